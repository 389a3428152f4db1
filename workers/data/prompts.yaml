# Model-written prompts from which a source model writes its own calibration and evaluation text.
# A request goes through the chat template if there is one. An opening is continued as it stands.
# Kinds alternate, so that any first few are varied. The two lists share nothing.
calibration:
  - opening: "The harbour town was founded in 1642, when"
  - request: "Write a Python function that merges overlapping intervals, with tests."
  - opening: "Die Geschichte der Eisenbahn in Mitteleuropa begann"
  - request: "You can call the function get_forecast(city: str, days: int). Answer with {\"name\": ..., \"arguments\": {...}} in JSON, then explain.\nWill it rain in Lisbon this weekend?"
  - request: "Explain how vaccines train the immune system."
  - opening: "#include <stdio.h>\n#include <stdlib.h>\n\n/* A ring buffer of fixed size. */\n"
  - opening: "长江是亚洲最长的河流，"
  - request: "A tank fills at 12 litres a minute and drains at 7. It holds 340 litres. When is it full?"
  - opening: "She had not meant to open the letter, but"
  - request: "¿Cuáles son las ventajas y los inconvenientes de la energía solar?"
  - opening: "Abstract. We study the convergence of stochastic gradient methods when"
  - request: "Write an SQL query for the three best-selling products of each month, and explain it."
  - opening: "Shares fell sharply on Tuesday after the central bank"
  - request: "You can call the function search_flights(origin: str, destination: str, date: str). Answer with {\"name\": ..., \"arguments\": {...}} in JSON, then explain.\nGet me from Oslo to Rome on 3 May."
  - opening: "Москва является крупнейшим городом страны и"
  - request: "My landlord will not return my deposit. Draft a firm, polite letter."
  - opening: "import { useEffect, useState } from 'react';\n\nexport function"
  - opening: "The 1987 season was the club's worst in two decades. After"
  - request: "Raconte l'histoire d'un gardien de phare qui a peur de la mer."
  - opening: "Theorem 2.1. Let $G$ be a finite group of order $p^n$. Then"
  - request: "Compare the Roman Republic with the Roman Empire in a Markdown table."
  - opening: "日本の四季はそれぞれに特徴があり、"
  - opening: "Ingredients\n\n- 250 g plain flour\n- 2 eggs\n"
  - request: "Why does this fail to compile in Rust?\n```rust\nlet a = vec![1];\nlet b = a;\na.len();\n```"
  - opening: "This Agreement is made between the Supplier and the Customer. 1. Definitions."
  - request: "You can call the function convert_currency(amount: float, source: str, target: str). Answer with {\"name\": ..., \"arguments\": {...}} in JSON, then explain.\nWhat is 75 euros in yen?"
  - opening: "The patient, aged 58, presented with a three-day history of"
  - opening: "تعتبر القراءة من أهم الوسائل التي"
  - request: "I can't decide whether to change careers at forty. Talk it through with me."
  - opening: "{\n  \"service\": \"billing\",\n  \"replicas\": 3,\n  \"routes\": ["
  - opening: "The album was recorded over six weeks and released to mixed reviews."
  - opening: "ok so I finally tried the new update and honestly"

evaluation:
  - request: "Describe how glaciers shape valleys."
  - opening: "def parse_duration(text: str) -> int:\n"
  - opening: "The observatory was completed in 1911 and"
  - request: "Quels conseils donnerais-tu pour apprendre le piano ?"
  - request: "You can call the function create_event(title: str, start: str, minutes: int). Answer with {\"name\": ..., \"arguments\": {...}} in JSON, then explain.\nBook the dentist for Friday at nine."
  - opening: "By the third night of the storm, the crew"
  - request: "Two trains 420 km apart approach at 60 and 80 km/h. When and where do they meet?"
  - opening: "人工智能的发展改变了"
  - request: "Write a shell script that backs up a folder and keeps the last seven copies."
  - opening: "City officials announced on Monday that"
  - request: "Erkläre den Unterschied zwischen Wetter und Klima."
  - opening: "In thermodynamics, entropy is"
  - request: "Plan a five-day walking holiday on a small budget."
  - opening: "public final class LruCache<K, V> {\n"
  - opening: "La cocina del norte de España se caracteriza por"
  - request: "Argue for, and then against, a four-day working week."

# For runtimes. Each request has a short answer, which a chat model should give and then stop.
questions:
  "What is the capital of France? Answer in one word.": "Paris"
  "What colour is a clear sky at noon? Answer in one word.": "blue"
  "What is 2 + 2? Answer with the number only.": "4"
  "Which planet do people live on? Answer in one word.": "Earth"
sample_chat:
  - {role: user, content: "Name a fruit."}
  - {role: assistant, content: "A pear."}
  - {role: user, content: "And another?"}
tokenizer_probes:
  - "for (i = 0; i < 12345; i++) {\n\ttotal += cost[i];  // isn't it   cheap?\n}\n\n"
  - "Déjà vu at $3.50 🙂🚀, 東京タワー, Привет, नमस्ते"
