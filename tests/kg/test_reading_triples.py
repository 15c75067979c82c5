"""Triples from files, data frames and arrays."""

import csv
import gzip
import io
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_graph import generate_random_triples, generate_triples

from tenfold import kg

ROWS = [
    ("NA", "is", "007"),
    ("7", "is", "null"),
    ("Zoë, Jr.", "说", 'a "b" c'),
    ("#1", "is", "1e3"),
]


def format_rows(rows=ROWS, **options):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


def read_content(directory, content, name="train.txt", **options):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    (directory / "test.txt").touch()
    return kg.read(directory, **options)


RAW = "".join("\t".join(row) + "\n" for row in ROWS)
FORMS = {
    "tabs": RAW,
    "quoted tabs": format_rows(delimiter="\t"),
    "commas": format_rows(),
    "semicolons": format_rows(delimiter=";"),
    "spaces": format_rows(delimiter=" "),
    "all quoted": format_rows(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "crlf and a byte order mark": "\ufeff" + format_rows(lineterminator="\r\n"),
    "cr": format_rows(lineterminator="\r"),
    "blank lines": "\n \n" + RAW.replace("\n", " \t\n\t\t\n\n"),
    "a header": format_rows([("Subject", "Predicate", "Object"), *ROWS]),
    "another order": format_rows(
        [("", "tail_id", "head_id", "relation"), *((1, t, h, r) for h, r, t in ROWS)]
    ),
    "decomposed": unicodedata.normalize("NFD", RAW),
    "no-break spaces": RAW + RAW.replace(" ", "\xa0"),
    "repeats": (RAW * 2).rstrip(),
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_graph(tmp_path, text):
    assert sorted(read_content(tmp_path, text).triples("train")) == sorted(ROWS)


def test_gzip_column_order_and_raw_quotes(tmp_path):
    content = gzip.compress(b'"Weird Al" Yankovic\tLynwood\tborn in\n')
    graph = read_content(tmp_path, content, "train.tsv.gz", columns="htr")
    assert graph.triples("train") == [('"Weird Al" Yankovic', "born in", "Lynwood")]


@pytest.mark.parametrize(
    ("content", "name", "expected_message"),
    [
        ("a\tb\tc\n\nd\te\n", "train.txt", r"train\.txt, line 3: expected"),
        ("a,b,c\na,b,c,d\n", "train.csv", "line 2"),
        ("a,b,c\na,,c\n", "train.csv", "line 2"),
        ('a,b,c\n"a,b,c\nd,e,f\n', "train.csv", "line 2"),
        ("a,b,c\né,b,c".encode("latin-1"), "train.csv", "line 2: not UTF-8"),
        (RAW.encode("utf-16"), "train.txt", "not UTF-8"),
        (gzip.compress(RAW.encode(), mtime=0)[:-9], "train.gz", "truncated"),
        ("New York,United States\n", "train.csv", "line 1"),
        ("a\tb\tc\t-1\n", "train.txt", "further columns need a header"),
        ("h,r,t,negated\na,b,c,0\n", "train.csv", "'negated' holds truth values"),
        ("h,r,t,label\na,b,c,0\na,b,d,\n", "train.csv", "'label' has no truth value in data row 2"),
        ("source,target,kind\na,b,c\n", "train.csv", "--header"),
        ("<a> <b> <c> .\n<a> <b> <c> <d> .\n", "train.nt", "line 2: expected an N-Triples"),
        ("", "train.txt", "no triple"),
        (format_rows([("who", "what", "whom"), *generate_triples()]), "train.csv", "--header"),
    ],
)
def test_invalid_file_raises_an_error_that_names_the_cause(
    tmp_path, content, name, expected_message
):
    with pytest.raises(ValueError, match=expected_message):
        read_content(tmp_path, content, name)


def test_an_unusual_header_can_be_declared(tmp_path):
    graph = read_content(
        tmp_path, format_rows([("who", "what", "whom"), *generate_triples()]), header=True
    )
    assert sorted(graph.triples("train")) == sorted(generate_triples())


@given(content=st.text('ab\t,;" \n\r\ufeff', max_size=40) | st.binary(max_size=40))
def test_any_bytes_give_a_graph_or_name_the_file(tmp_path, content):
    try:
        outcome = read_content(tmp_path, content)
    except ValueError as error:
        outcome = str(error)
    assert "train.txt" in outcome if isinstance(outcome, str) else len(outcome.train)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Curie, M;wed;Curie, P\nBohr, N;saw;Bohr, A\n", ("Curie, M", "wed", "Curie, P")),
        ("a;b,c;d,e\nf,g,h\n", ("a;b", "c;d", "e")),
        ("A,_D.C.,_US in B\nC in D\n", ("A,_D.C.,_US", "in", "B")),
        ("a, b | c | d, e\n", ("a, b", "c", "d, e")),
        ("sep=,\na;b,c,d;e\n", ("a;b", "c", "d;e")),
        ('a,says,"one\n\ntwo"\nb,says,c\n', ("a", "says", "one\n\ntwo")),
        ('a\tsays\t"one\ntwo"\nb\tsays\tc\n', ("a", "says", "one\ntwo")),
        ('"Hero\tby\tB\nsingle\tsize\t12"\n', ('"Hero', "by", "B")),
        ("'a, b','c','d'\n", ("a, b", "c", "d")),
        ("# from a survey\n#\na,b,c\n", ("a", "b", "c")),
        ("Survey\n\nsource,target,label\na,c,b\n", ("a", "b", "c")),
    ],
)
def test_delimiters_and_quotes_are_resolved(tmp_path, content, expected):
    assert expected in read_content(tmp_path, content).triples("train")


@pytest.mark.parametrize(
    "labels", [("1", "-1"), ("TRUE", "False"), ("1.00E+00", "0.0"), ("yes", "no")]
)
def test_rows_with_a_false_label_are_skipped(tmp_path, labels):
    content = "label,head,relation,tail,weight\n{},a,r,b,2\n{},a,r,c,3\n".format(*labels)
    graph = read_content(tmp_path, content)
    assert (graph.triples("train"), graph.entities) == ([("a", "r", "b")], ("a", "b"))
    assert "1 rows with a false 'label'" in graph.notes[0]
    assert "'weight' is ignored" in graph.notes[1]


def test_file_without_a_header_has_the_columns_of_the_training_file(tmp_path):
    (tmp_path / "valid.txt").write_text("b,a,r\n")
    assert read_content(tmp_path, "head,tail,relation\na,b,r\n").triples("valid") == [
        ("b", "r", "a")
    ]


@pytest.mark.parametrize("name", ["train.nt", "train.txt"])
def test_n_triples_terms_are_decoded(tmp_path, name):
    content = r"""# a comment
<http://e.org/a,b> <http://e.org/p> _:n1.
_:n1	<http://e.org/p>	"caf\u00E9 \"x\" # y ."@EN . # another comment

<http://e.org/\u00E9><http://e.org/p>"1"^^<http://www.w3.org/2001/XMLSchema#string>.
"""
    assert set(read_content(tmp_path, content, name).triples("train")) == {
        ("http://e.org/a,b", "http://e.org/p", "_:n1"),
        ("_:n1", "http://e.org/p", '"café "x" # y ."@en'),
        ("http://e.org/é", "http://e.org/p", '"1"'),
    }


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_data_frame_columns_are_matched_by_title(library):
    create_frame = pytest.importorskip(library).DataFrame
    for columns in (
        {"head": ["a", "b"], "tail": ["b", "c"], "relation": ["r", "s"], "label": [True, False]},
        {"Source": ["a"], "Target": ["b"], "kind": ["r"]},
    ):
        assert kg.Graph(create_frame(columns)).triples("train") == [("a", "r", "b")]
    with pytest.raises(ValueError, match="title three of them"):
        kg.Graph(create_frame({title: [1] for title in "wxyz"}))


def test_dictionaries_are_matched_by_key():
    graph = kg.Graph([{"object": "b", "subject": "a", "predicate": "r"}])
    assert graph.triples("train") == [("a", "r", "b")]


def test_split_of_a_triple_is_independent_of_the_others(tmp_path):
    rows = generate_random_triples(4000, 2000)
    graphs = []
    for subset in (rows, rows[::-3]):
        (tmp_path / "all.csv").write_text(format_rows(subset))
        graphs.append(kg.read(tmp_path / "all.csv"))
    for split, fraction in {"train": 0.9, "valid": 0.05, "test": 0.05}.items():
        triples = set(graphs[0].triples(split))
        assert set(graphs[1].triples(split)) == triples & set(rows[::-3])
        assert len(triples) / len(rows) == pytest.approx(fraction, abs=0.012)
    assert kg.Graph.split(rows, rng=1).triples("test") != graphs[0].triples("test")


def test_graph_reports_duplicate_leaked_and_unseen_triples():
    graph = kg.Graph(np.array([[1, 0, 2], [1, 0, 2]]), test=[("1", "0", "2"), (1, 0, 10)])
    assert graph.entities == ("1", "2", "10")
    assert graph.notes == (
        "1 train triples are repeats, and count once",
        "the valid split is empty",
        "1 test triples also stand in train",
        "1 test triples name something that train lacks",
    )
