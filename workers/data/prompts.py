"""Model-written prompts from which a source model writes its own calibration and evaluation text.

A prompt is a request, which goes through the chat template if there is one, or an opening to continue.
Kinds alternate, so that any first few are varied. The two lists share nothing.
"""

from typing import NamedTuple


class Prompt(NamedTuple):
    text: str
    is_request: bool


def _ask(text: str) -> Prompt:
    return Prompt(text, is_request=True)


def _open(text: str) -> Prompt:
    return Prompt(text, is_request=False)


def _tool(signature: str, request: str) -> Prompt:
    form = '{"name": ..., "arguments": {...}}'
    return _ask(
        f"You can call the function {signature}. Answer with {form} in JSON, then explain.\n{request}"
    )


CALIBRATION_PROMPTS = (
    _open("The harbour town was founded in 1642, when"),
    _ask("Write a Python function that merges overlapping intervals, with tests."),
    _open("Die Geschichte der Eisenbahn in Mitteleuropa begann"),
    _tool("get_forecast(city: str, days: int)", "Will it rain in Lisbon this weekend?"),
    _ask("Explain how vaccines train the immune system."),
    _open("#include <stdio.h>\n#include <stdlib.h>\n\n/* A ring buffer of fixed size. */\n"),
    _open("长江是亚洲最长的河流，"),
    _ask("A tank fills at 12 litres a minute and drains at 7. It holds 340 litres. When is it full?"),
    _open("She had not meant to open the letter, but"),
    _ask("¿Cuáles son las ventajas y los inconvenientes de la energía solar?"),
    _open("Abstract. We study the convergence of stochastic gradient methods when"),
    _ask("Write an SQL query for the three best-selling products of each month, and explain it."),
    _open("Shares fell sharply on Tuesday after the central bank"),
    _tool("search_flights(origin: str, destination: str, date: str)", "Get me from Oslo to Rome on 3 May."),
    _open("Москва является крупнейшим городом страны и"),
    _ask("My landlord will not return my deposit. Draft a firm, polite letter."),
    _open("import { useEffect, useState } from 'react';\n\nexport function"),
    _open("The 1987 season was the club's worst in two decades. After"),
    _ask("Raconte l'histoire d'un gardien de phare qui a peur de la mer."),
    _open("Theorem 2.1. Let $G$ be a finite group of order $p^n$. Then"),
    _ask("Compare the Roman Republic with the Roman Empire in a Markdown table."),
    _open("日本の四季はそれぞれに特徴があり、"),
    _open("Ingredients\n\n- 250 g plain flour\n- 2 eggs\n"),
    _ask("Why does this fail to compile in Rust?\n```rust\nlet a = vec![1];\nlet b = a;\na.len();\n```"),
    _open("This Agreement is made between the Supplier and the Customer. 1. Definitions."),
    _tool("convert_currency(amount: float, source: str, target: str)", "What is 75 euros in yen?"),
    _open("The patient, aged 58, presented with a three-day history of"),
    _open("تعتبر القراءة من أهم الوسائل التي"),
    _ask("I can't decide whether to change careers at forty. Talk it through with me."),
    _open('{\n  "service": "billing",\n  "replicas": 3,\n  "routes": ['),
    _open("The album was recorded over six weeks and released to mixed reviews."),
    _open("ok so I finally tried the new update and honestly"),
)

EVALUATION_PROMPTS = (
    _ask("Describe how glaciers shape valleys."),
    _open("def parse_duration(text: str) -> int:\n"),
    _open("The observatory was completed in 1911 and"),
    _ask("Quels conseils donnerais-tu pour apprendre le piano ?"),
    _tool("create_event(title: str, start: str, minutes: int)", "Book the dentist for Friday at nine."),
    _open("By the third night of the storm, the crew"),
    _ask("Two trains 420 km apart approach at 60 and 80 km/h. When and where do they meet?"),
    _open("人工智能的发展改变了"),
    _ask("Write a shell script that backs up a folder and keeps the last seven copies."),
    _open("City officials announced on Monday that"),
    _ask("Erkläre den Unterschied zwischen Wetter und Klima."),
    _open("In thermodynamics, entropy is"),
    _ask("Plan a five-day walking holiday on a small budget."),
    _open("public final class LruCache<K, V> {\n"),
    _open("La cocina del norte de España se caracteriza por"),
    _ask("Argue for, and then against, a four-day working week."),
)

# For runtimes. Each request has a short answer, which a chat model should give and then stop.
QUESTIONS = {
    "What is the capital of France? Answer in one word.": "Paris",
    "What colour is a clear sky at noon? Answer in one word.": "blue",
    "What is 2 + 2? Answer with the number only.": "4",
    "Which planet do people live on? Answer in one word.": "Earth",
}
SAMPLE_CHAT = (
    {"role": "user", "content": "Name a fruit."},
    {"role": "assistant", "content": "A pear."},
    {"role": "user", "content": "And another?"},
)
TOKENIZER_PROBES = (
    "for (i = 0; i < 12345; i++) {\n\ttotal += cost[i];  // isn't it   cheap?\n}\n\n",
    "Déjà vu at $3.50 🙂🚀, 東京タワー, Привет, नमस्ते",
)
