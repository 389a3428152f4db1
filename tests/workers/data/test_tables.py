"""Tables as spreadsheets and other programs save them."""

import gzip
import json
import random

import pytest

from cluster.errors import InputError
from tests.support.data_sets import (
    TURNS,
    as_csv,
    as_excel,
    as_parquet,
    chat,
    lines,
)
from workers.data.datasets import read_data_set

ALPACA = [["instruction", "input", "output"], ['Say "é";\nthen, stop', "", "a\tb"], ["Add.", "1, 2", 3]]
ASKED = [chat('Say "é";\nthen, stop', "a\tb"), chat("Add.\n\n1, 2", "3")]
TABLES = {
    "plain.csv": as_csv(ALPACA),
    "tabs.tsv": as_csv(ALPACA, "\t").encode("utf-16"),
    "german.CSV": as_csv(ALPACA, ";").encode("utf-8-sig"),
    "gaps.csv.gz": gzip.compress(
        as_csv([[], [" Instruction", "INPUT", "Output ", ""], ALPACA[1], ["", "", ""], ALPACA[2]]).encode()
    ),
    "spaced.csv": 'instruction, input, output\n"Say ""é"";\nthen, stop", , a\tb\nAdd., "1, 2", 3\n',
    "joined.csv": as_csv([*ALPACA[:2], *ALPACA[::2]]),
    "book.xlsx": as_excel(one=ALPACA[:2], two=ALPACA[::2], blank=[]),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_read_by_its_columns(read, name):
    assert read(name, TABLES[name]) == (ASKED, [])


def test_what_stands_around_a_table_is_named(read):
    titled = [["Text", "", ""], ["Exported, in 2026"], [], *ALPACA]
    assert read("a.csv", as_csv(titled, ";")) == (ASKED, ["Not used in a.csv: the lines above the header."])
    assert read("a.xlsx", as_excel(notes=[["Read me"]], rows=ALPACA)) == (
        ASKED,
        ["Not used in a.xlsx: the sheet notes."],
    )


def test_one_column_has_no_separator(read):
    assert read("a.csv", 'Text\na, b; c\n"d\ne"\n') == ([{"text": "a, b; c"}, {"text": "d\ne"}], [])


@pytest.mark.parametrize(
    "said",
    [
        "Nav: home | text | about",
        "See:\n| Input | Output |\n| a | b |",
        "id,question,answer",
        "=== Heading ===",
        "[1, 2]",
    ],
)
def test_no_cell_is_taken_for_a_header_or_a_formula(read, said):
    table, expected = [["text", "id"], [said, ""], ["a | b", ""]], [{"text": said}, {"text": "a | b"}]
    assert read("a.csv", as_csv(table)) == read("a.xlsx", as_excel(a=table)) == (expected, [])


def test_cells_as_other_programs_save_them(read):
    assert read("a.tsv", 'text\tid\n"Stay," he said.\t\n"Go"\t\n')[0] == [
        {"text": '"Stay," he said.'},
        {"text": '"Go"'},
    ]
    assert read("a.xlsx", as_excel(a=[["text"], ["a_x000D_\nb"]]))[0] == [{"text": "a\nb"}]
    asked, answered = (json.dumps([turn]) for turn in TURNS)
    assert read("a.csv", as_csv([["prompt", "completion"], [asked, answered]]))[0] == [chat("Q", "A")]
    assert read("a.csv", as_csv([["chat"], [json.dumps(TURNS)]]), "chat")[0] == [chat("Q", "A")]


def test_any_cells_come_back_from_a_table(read):
    rng = random.Random(0)
    for separator in ",;\t|":
        cells = [
            "x" + "".join(rng.choices('ab ,;\t|"\n\u2028é', k=rng.randrange(9))) + "y" for _ in range(200)
        ]
        table = as_csv([["text", "id"], *([cell, ""] for cell in cells)], separator)
        assert read("a.csv", table) == ([{"text": cell} for cell in cells], [])


def test_prose_that_is_called_a_table_is_still_read_as_text(tmp_path):
    (tmp_path / "a.csv").write_text(
        prose := "It was a dark night, and the rain fell in torrents.\nFine\nThen it stopped."
    )
    found = read_data_set(str(tmp_path / "a.csv"), "file")
    assert (found.content.decode(), found.warnings) == (
        prose,
        ["a.csv is read as plain text. If it has a header, name a column with --text-column."],
    )


NEWS = [
    {"article": f"Report {number} of the day.", "highlights": "In short.", "id": "7"} for number in range(20)
]


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv", "xlsx"])
def test_a_column_of_any_name_is_read_on_request(planned, ending):
    table = [list(NEWS[0]), *(list(row.values()) for row in NEWS)]
    data = {
        "jsonl": lines(NEWS),
        "parquet": as_parquet(NEWS),
        "csv": as_csv(table),
        "xlsx": as_excel(a=table),
    }[ending]
    with pytest.raises(InputError, match=r"article, highlights, id\. Name the one .* --text-column"):
        planned(f"news.{ending}", data)
    with pytest.raises(InputError, match="no column artcle"):
        planned(f"news.{ending}", data, text_column="artcle")
    plan = planned(f"news.{ending}", data, text_column="Article")
    assert plan.calibrations[0].texts[0].decode() == "".join(row["article"] + "\n\n" for row in NEWS)
    assert plan.warnings[0] == f"Not used in news.{ending}: highlights, id."
