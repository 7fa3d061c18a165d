import json
import tracemalloc

import pytest

from quadtone.api.options import FILE_KINDS, OPTIONS, Kind
from quadtone.client.batch.prompts import read_prompts
from quadtone.client.batch.rows import PromptFileError

EXPECTED = [
    ("a café, at “dusk”", {"seed": 0, "guidance": 3.5, "negative_prompt": "blur"}),
    ('a sign; it says "OPEN"', {"seed": 1234}),
]
CSV = (
    "prompt,seed,guidance,negative_prompt\n"
    '"a café, at “dusk”",0,3.5,blur\n'
    '"a sign; it says ""OPEN""",1234,,\n'
)
SEMICOLONS = (
    "Prompt;SEED;Guidance;Negative prompt\n"
    "a café, at “dusk”;0;3,5;blur\n"
    '"a sign; it says ""OPEN""";1.234;;\n'
)
TSV = (
    "prompt\tseed\tguidance\tnegative-prompt\n"
    "a café, at “dusk”\t0\t3.5\tblur\n"
    'a sign; it says "OPEN"\t1234\n'
)
OBJECTS = [{"prompt": prompt, **options} for prompt, options in EXPECTED]
JSONL = "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in OBJECTS)

FORMS = {
    "clean.csv": CSV,
    "semicolons.csv": SEMICOLONS,
    "separator-hint.csv": "sep=;\n" + SEMICOLONS,
    "title.CSV": "Prompts for Monday, final,,\nprompt\n\n" + CSV,
    "empty-rows.csv": "\n" + CSV.replace("blur\n", "blur\n\n,,,\n  \n") + ",,,\n",
    "spaces.csv": CSV.replace(",0,3.5,blur", ", 0 , 3.5, blur ").replace(
        "prompt,seed", " prompt, seed "
    ),
    "pandas.csv": ',prompt,seed,guidance,negativePrompt\n0,"a café, at “dusk”",0.0,3.5,blur\n'
    '1,"a sign; it says ""OPEN""","1,234",NaN,\n',
    "notes.csv": CSV.replace("prompt\n", "prompt,#notes,\n").replace("blur", "blur,for Ana,"),
    "joined.csv": CSV.replace("blur\n", "blur\n" + CSV.partition("\n")[0] + "\n"),
    "recased.csv": CSV.replace("blur\n", "blur\n" + CSV.partition("\n")[0].upper() + "\n"),
    "trailing.csv": CSV.replace("blur\n", "blur,\n").replace("1234,,", "1234,,,"),
    "r.csv": CSV.replace("1234,,", "1234,NA,NA"),
    "pasted.csv": "```csv\n" + CSV.replace("a sign", "a\xa0sign") + "```\n",
    "clean.tsv": TSV,
    "unicode-text.txt": TSV,
    "clean.jsonl": JSONL,
    "renamed.txt": JSONL,
    "loose.jsonl": "\n"
    + JSONL.replace('"seed": 1234', '"Seed": "1234", "steps": null').replace("\n", "\n\n"),
    "nan.jsonl": JSONL.replace("1234", '1234, "negative_prompt": NaN'),
    "array.json": json.dumps(OBJECTS, indent=2),
    "array.txt": json.dumps(OBJECTS, indent=2),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(row.prompt, row.options) for row in read_prompts(tmp_path / name)]

    return read


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_as_the_clean_file_in_every_encoding(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        for newline in ("\n", "\r\n", "\r"):
            assert read(name, FORMS[name].replace("\n", newline).encode(encoding)) == EXPECTED, (
                encoding,
                newline,
            )


def test_a_text_line_is_a_prompt_whatever_it_holds(read):
    lines = [
        "#1 fan, cheering; loudly",
        '"OPEN" on a door',
        "{red|blue} kite",
        "prompt",
        "a\u2028b",
        "猫",
    ]
    assert read("p.txt", "\n \n".join(lines) + "\n\x1a") == [(line, {}) for line in lines]


def test_one_column_needs_no_quotes(read):
    assert read("p.csv", 'Prompt\nred, round; small\n"two\r\nlines"\n') == [
        ("red, round; small", {}),
        ("two\nlines", {}),
    ]


def test_accents_are_composed(read):
    assert read("p.txt", "cafe\u0301") == [("caf\xe9", {})]


def test_windows_1252_that_is_partly_valid_utf8(read):
    assert read("p.txt", "“CAFÉ” sign".encode("cp1252")) == [("“CAFÉ” sign", {})]


@pytest.mark.parametrize(
    "text", ["£5", "ÀÉÎ", "🐱🐱🔥✨!!", "猫", "кот в лесу", "((best))::{{x}}<<>>"]
)
def test_utf8_is_never_taken_for_anything_else(read, caplog, text):
    assert read("p.txt", text) == [(text, {})]
    assert not caplog.text


@pytest.mark.parametrize(
    "content", ["café".encode("cp1252"), "café\r\n".encode() + "thé\r\n".encode("cp1252")]
)
def test_any_other_encoding_is_announced(read, caplog, content):
    read("p.txt", content)
    assert "p.txt is read as cp1252. If that is wrong, pass --encoding" in caplog.text


def test_a_control_character_is_named_and_does_not_turn_utf8_into_utf16(read):
    with pytest.raises(PromptFileError, match=r"control character '\\x1b'"):
        read("p.txt", b"a red \x1b circle")


def test_an_encoding_can_be_named(tmp_path, caplog):
    (path := tmp_path / "p.txt").write_bytes("a cat\nкрасный круг\n".encode("cp1251"))
    assert [row.prompt for row in read_prompts(path, "cp1251")] == ["a cat", "красный круг"]
    assert not caplog.text
    for encoding, message in (
        ("utf-8", "it is not utf-8: byte 6 is 0xea"),
        ("klingon", "not a text encoding"),
    ):
        with pytest.raises(PromptFileError, match=message):
            read_prompts(path, encoding)


@pytest.mark.parametrize(
    "name", [name for name, option in OPTIONS.items() if option.column and name != "prompt"]
)
def test_every_request_option_has_a_column(read, tmp_path, name):
    (picture := tmp_path / "a.png").touch()
    samples = {Kind.INTEGER: ("7", 7), Kind.NUMBER: ("0.5", 0.5), Kind.SWITCH: ("FALSE", False)}
    samples |= dict.fromkeys(FILE_KINDS, ("a.png", picture))
    cell, value = samples.get(OPTIONS[name].kind, ("ink", "ink"))
    assert read("p.csv", f"prompt,{name}\na,{cell}\n") == [
        ("a", {name: (value,) if OPTIONS[name].repeated else value})
    ]


def test_cells_are_read_as_spreadsheets_write_them(read, tmp_path):
    (tmp_path / "in").mkdir()
    (picture := tmp_path / "in" / "a.png").touch()
    table = (
        "prompt;size;steps;frames;guidance 2;flow_shift;max_sequence_length;"
        "first_frame;last_frame;count;use_lora\n"
        "a;64 × 32;4,0;9;,5;3;77;in/a.png;in\\a.png;2;ink:0,5, wash\n"
    )
    numbers = {
        "width": 64,
        "height": 32,
        "steps": 4,
        "frames": 9,
        "guidance_2": 0.5,
        "flow_shift": 3,
        "count": 2,
    }
    rest = {
        "max_sequence_length": 77,
        "first_frame": picture,
        "last_frame": picture,
        "use_lora": ("ink:0.5", "wash"),
    }
    assert read("p.csv", table) == [("a", numbers | rest)]
    lines = '{"prompt": "a", "use_lora": {"ink": 0.5}}\n{"prompt": "a", "use_lora": ["ink:0.5"]}'
    assert read("p.jsonl", lines) == [("a", {"use_lora": ("ink:0.5",)})] * 2


def test_nothing_is_guessed_from_a_prompt_or_an_adapters_name(read):
    assert read("p.csv", "prompt;use_lora\nsum;ink:1,3d\n") == [
        ("sum", {"use_lora": ("ink:1", "3d")})
    ]


def test_json_can_give_a_blank_negative_prompt(read):
    lines = '{"prompt": "a", "negative_prompt": " "}\n{"prompt": "a", "negative_prompt": ""}'
    assert read("p.jsonl", lines) == [("a", {"negative_prompt": " "}), ("a", {})]


def test_the_largest_seed_keeps_every_digit(read):
    assert read("p.csv", f"prompt,seed\na,{2**64 - 1}\n") == [("a", {"seed": 2**64 - 1})]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "p.csv",
            "title\nprompt,stpes\na,4\n",
            "line 2: unknown column 'stpes' (did you mean 'steps'?)",
        ),
        ("p.csv", "prompt,seed,Seed\na,1,2\n", "line 1: seed is given twice"),
        ("p.csv", "a cat,1\na dog,2\n", "line 1: no header with a 'prompt' column"),
        ("p.csv", "prompt,guidance\na,3,5\n", "line 2: '5' is in a column with no name"),
        (
            "p.csv",
            'prompt,seed\n"a\nb",1\nred, round\n',
            "line 4: seed 'round' is not a whole number",
        ),
        ("p.csv", 'prompt,seed\na,1\n"open,2\nb,3\n', "line 3: its quotes do not pair up"),
        (
            "p.csv",
            "prompt,seed\na,1.23457E+11\n",
            "line 2: seed '1.23457E+11' may have lost digits",
        ),
        ("p.csv", "prompt,seed\na,1.234\n", "line 2: seed '1.234' could be 1234 or a decimal"),
        ("p.csv", "prompt;steps\na;4.000\n", "line 2: steps '4.000' could be 4000 or a decimal"),
        ("p.csv", "prompt;guidance\na;1,000\n", "line 2: guidance '1,000' could be 1 or 1000"),
        ("p.csv", "prompt,guidance\na,1e999\n", "line 2: guidance '1e999' is not a number"),
        ("p.csv", "prompt,seed\na,-1\n", "line 2: seed '-1' is not a whole number from 0 up"),
        ("p.csv", f"prompt,seed\na,{2**64}\n", "line 2: seed cannot be"),
        (
            "p.csv",
            "prompt,SKU,stpes\na,1,2\n",
            "unknown columns 'SKU', 'stpes' (did you mean 'steps'?). Start",
        ),
        (
            "p.csv",
            "prompt,name,country,weight,stage,site\na\n",
            "'name', 'country', 'weight', 'stage', 'site'. Start",
        ),
        (
            "p.csv",
            "prompt,hieght,negative,promt\na\n",
            "'height'?), 'negative' (did you mean 'negative_prompt'?), ",
        ),
        pytest.param(
            "p.csv", f"prompt,guidance\na,{'1' * 100_000}x\n", "is not a number", id="long number"
        ),
        pytest.param(
            "p.jsonl", f'{{"prompt": "a", "#x": {"[" * 17}{"]" * 17}}}', "nested deeper", id="deep"
        ),
        pytest.param(
            "p.jsonl", f'{{"prompt": {"[" * 100_000}', "line 1: it is not JSON", id="very deep"
        ),
        ("p.csv", "prompt,seed\n,1\n", "line 2: the prompt is empty"),
        ("p.csv", "prompt,size,width\na,64x64,32\n", "line 2: size and width disagree"),
        (
            "p.csv",
            "prompt,first_frame\na,gone.png\n",
            "line 2: first_frame 'gone.png' is not a file",
        ),
        ("p.csv", "prompt,seed\na,1\nprompt,seed,steps\nb,2,4\n", "line 3: it is a second header"),
        (
            "p.csv",
            "prompt,negative_prompt\na,b\nnegative_prompt,prompt\nc,d\n",
            "line 3: it is a second header",
        ),
        ("p.csv", "prompt\n" + "a\n" * 60 + "prompt,seed\nb,1\n", "line 62: it is a second header"),
        (
            "p.csv",
            "prompt,negative_prompt\na cat, sitting,\na dog,\n",
            "line 2: it has 3 cells, not 2",
        ),
        ("p.csv", "prompt,guidance,steps\na,3,\nb,3,5,\n", "line 3: it has 4 cells, not 3"),
        ("p.csv", "prompt\n#NAME?\n", "line 2: prompt '#NAME?' is a spreadsheet's error"),
        ("p.txt", "a cat\nprompt, size\na dog\n", "line 2: it could be a header or a prompt"),
        ("p.txt", "text\tseed\na cat\t1\n", "line 1: no header with a 'prompt' column"),
        ("p.txt", '{"text": "a cat"}\n', "line 1: unknown column 'text'"),
        ("p.jsonl", '{"prompt": "a", "seed": 9007199254740993.0}', "may have lost digits"),
        ("p.jsonl", '{"prompt": NaN, "seed": 1}', "line 1: the prompt is empty"),
        ("p.jsonl", '{"prompt": "a\\u0000"}', "line 1: prompt holds the control character"),
        ("p.csv", "prompt\n", "holds no prompts"),
        ("p.csv", "", "holds no prompts"),
        ("p.csv", b"PK\x03\x04...", "save it as CSV"),
        ("p.txt", "a cat\ncaf\ufffd\n", "line 2: prompt holds U+FFFD"),
        ("p.txt", "Prompt\na cat\n", "line 1: 'Prompt' could be a header or a prompt"),
        ("p.txt", "a cat sat on a mat\nb\0c\n", "line 2: it holds the control character"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "b\n', "line 3: it is not JSON"),
        ("p.jsonl", '{"prompt": "a", "seed": 1, "seed": 2}', "line 1: seed is given twice"),
        ("p.jsonl", '{"prompt": "a", "steps": true}', "line 1: steps cannot be True"),
        ("p.jsonl", '{"prompt": "\\ud800"}', "line 1: prompt cannot be"),
        ("p.jsonl", '{"prompt": "a"}\n{"#id": 1}', "line 2: the prompt is empty"),
        ("p.jsonl", "7\n", "line 1: 7 is not an object"),
    ],
)
def test_what_is_wrong_or_ambiguous_names_the_line_and_the_cause(read, name, content, message):
    with pytest.raises(PromptFileError) as caught:
        read(name, content)
    assert message in str(caught.value)


def test_one_error_names_the_first_ten_faults_and_counts_the_rest(read):
    with pytest.raises(PromptFileError, match=r"(?s)line 3: .*line 12: [^\n]*\nand 2 more$"):
        read("p.csv", "prompt,seed\ngood,1\n" + "bad,x\n" * 12)


def test_memory_is_a_small_multiple_of_the_file(tmp_path):
    count, path = 5000, tmp_path / "p.csv"
    lines = (
        f"a red circle on black beside the number {n:06},{n},20,1024x768,3.5\n"
        for n in range(count)
    )
    path.write_text("prompt,seed,steps,size,guidance\n" + "".join(lines))
    tracemalloc.start()
    try:
        rows = read_prompts(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(rows) == count
    assert peak < 8 * path.stat().st_size
