"""Completion of tables, against regularised biases by a dense solve."""

import csv
import datetime
from pathlib import Path

import numpy as np
import pytest

import tenfold
from tenfold._tables.delimited import TextTable

KEYS = ["user", "item"]


def generate_ratings(interaction=1.0, row_count=2400, seed=0):
    rng = np.random.default_rng(seed)
    users, items = rng.integers(50, size=row_count), rng.integers(40, size=row_count)
    left, right = rng.standard_normal((50, 3)), rng.standard_normal((40, 3))
    products = (left[users, 1:] * right[items, 1:]).sum(axis=1)
    ratings = 30 + left[users, 0] + right[items, 0] + interaction * products
    ratings += 0.5 * rng.standard_normal(row_count)
    return {"user": [f"u{user}" for user in users], "item": items.tolist(), "rating": ratings}


def select_rows(frame, rows):
    return {name: column[rows] for name, column in frame.items()}


def compute_rmse(predictions, frame):
    return np.sqrt(np.mean((predictions - frame["rating"]) ** 2))


def compute_best_bias_rmse(train, test):
    def encode(frame):
        return np.hstack([np.equal.outer(frame[k], np.unique(train[k])) for k in KEYS]) * 1.0

    design, mean = encode(train), train["rating"].mean()
    gram, right_side = design.T @ design, design.T @ (train["rating"] - mean)
    solutions = (np.linalg.solve(gram + r * np.eye(len(gram)), right_side) for r in (0.1, 1, 3, 10))
    return min(compute_rmse(mean + encode(test) @ biases, test) for biases in solutions)


@pytest.fixture(scope="module")
def model():
    return tenfold.complete_table(generate_ratings(row_count=1200), KEYS, "rating").model


@pytest.mark.parametrize(("interaction", "max_ratio"), [(1.0, 0.5), (0.0, 1.003)])
def test_predictions_match_or_beat_tuned_biases(interaction, max_ratio):
    frame = generate_ratings(interaction)
    train, test = select_rows(frame, slice(1600)), select_rows(frame, slice(1600, None))
    fit = tenfold.complete_table(train, KEYS, "rating")
    rmse = compute_rmse(fit.model.predict(test), test)
    assert rmse < max_ratio * compute_best_bias_rmse(train, test)
    norm = np.sqrt(np.mean(train["rating"] ** 2))
    assert fit.error * norm == pytest.approx(compute_rmse(fit.model.predict(train), train))
    assert fit.validation_error * norm == pytest.approx(rmse, rel=0.25)


@pytest.mark.parametrize("shape", [(5,), (4, 3), (3, 2, 3)])
def test_repeated_keys_give_the_mean_of_each_combination(shape):
    rng = np.random.default_rng(0)
    means, indices = rng.standard_normal(shape), rng.integers(shape, size=(1500, len(shape)))
    frame = {f"key{mode}": column for mode, column in enumerate(indices.T)}
    values = means[tuple(indices.T)] + 0.2 * rng.standard_normal(1500)
    fit = tenfold.complete_table(frame | {"value": values}, list(frame), "value")
    np.testing.assert_allclose(fit.model.predict(frame), means[tuple(indices.T)], atol=0.15)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_in_any_row_order_give_the_same_model(model, library):
    frame = generate_ratings(row_count=1200)
    extra_row = {"user": "u1", "item": None, "rating": None}
    columns = {name: [*list(column)[::-1], extra_row[name]] for name, column in frame.items()}
    data_frame = pytest.importorskip(library).DataFrame(columns)
    fit = tenfold.complete_table(data_frame, KEYS, "rating")
    np.testing.assert_allclose(fit.model.predict(data_frame)[-2::-1], model.predict(frame))
    assert "1 rows have no rating" in fit.notes[0]


def test_keys_match_by_their_text(model):
    predictions = model.predict({"user": ["u1"] * 4, "item": [7, 7.0, "7", np.int8(7)]})
    assert len(set(predictions)) == 1
    assert predictions[0] != model.predict({"user": ["u1"], "item": ["007"]})[0]
    days = [datetime.datetime(2024, 1, 1), datetime.datetime(2024, 1, 2)] * 10
    dated = tenfold.complete_table({"day": days, "value": [1, 5] * 10}, ["day"], "value").model
    query = ["2024-01-02", datetime.date(2024, 1, 2), np.datetime64("2024-01-01")]
    np.testing.assert_allclose(dated.predict({"day": query}), [5, 5, 1], atol=1e-3)


def test_unseen_keys_get_typical_values(model):
    ratings = generate_ratings(row_count=1200)["rating"]
    user_mean = model.predict({"user": ["u1"] * 40, "item": range(40)}).mean()
    predictions = model.predict({"user": ["u1", "new"], "item": ["new", None]})
    np.testing.assert_allclose(predictions, [user_mean, ratings.mean()], atol=0.2)


def test_recommend_ranks_unknown_keys_by_prediction(model):
    frame = generate_ratings(row_count=1200)
    known = {item for user, item in zip(frame["user"], frame["item"], strict=True) if user == "u3"}
    predictions = model.predict({"user": ["u3"] * 40, "item": range(40)})
    ranking = np.argsort(-predictions).tolist()
    expected = [(item, pytest.approx(predictions[item])) for item in ranking if item not in known]
    assert model.recommend({"user": "u3"}, along="item", top=5) == expected[:5]
    assert [
        r.key for r in model.recommend({"user": "u3"}, "item", 99, include_known=True)
    ] == ranking


def test_saved_model_keeps_its_keys(model, tmp_path):
    tenfold.save(tmp_path / "model.npz", model)
    loaded = tenfold.load(tmp_path / "model.npz")
    assert loaded.recommend({"user": "u3"}, "item") == model.recommend({"user": "u3"}, "item")


@pytest.mark.parametrize(
    ("frame", "keys", "expected_message"),
    [
        ({"a": [1], "v": [1]}, ["b"], "one column 'b'"),
        ({"a": [1], "v": [1]}, ["a", "v"], "distinct columns"),
        ({"a": [1, 2], "v": [1, "good"]}, ["a"], "row 1 is 'good'"),
        ({"a": [1], "v": [np.inf]}, ["a"], "infinite"),
        ({"a": [1], "v": [None]}, ["a"], "has no value"),
        ({"a": [1], "v": [1, 2]}, ["a"], "has 1 rows"),
    ],
)
def test_complete_table_rejects_invalid_input(frame, keys, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        tenfold.complete_table(frame, keys, "v")


CLEAN_CSV = "user,item,rating\nann,NA,4.5\nann,007,2\nbob,NA,5\nbob,=1+1,3.5\n"
FIT = "table fit in.csv --keys user,item --value rating -o model.npz"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        "Ratings\n\n" + CLEAN_CSV.replace(",", ";").replace(".", ",") + ";;\n",
        CLEAN_CSV.replace(",", "\t").replace("user", " User "),
        CLEAN_CSV.replace("ann,007", "ann\xa0,007") + "Total,,15\n",
        CLEAN_CSV.replace(",", ", ").replace("ann", '"ann"') + "eve,007,N/A\n",
    ],
)
def test_command_reads_variants_like_the_clean_file(command, text):
    Path("in.csv").write_text(CLEAN_CSV)
    expected = command(FIT)
    Path("in.csv").write_bytes(text.encode())
    assert command(FIT) == expected
    assert expected["keys"] == {"user": 2, "item": 3}


def test_command_predicts_and_escapes_formulas(command):
    Path("in.csv").write_text(CLEAN_CSV)
    command(FIT)
    Path("pairs.csv").write_text("item,user,comment\n=1+1,ann,-3\nnew,bob,@SUM(A1)\n")
    assert command("table predict model.npz pairs.csv -o out.csv")["unseen_keys"]["item"] == 1
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["item", "user", "comment", "prediction"]
    assert [row[:3] for row in rows] == [["'=1+1", "ann", "-3"], ["new", "bob", "'@SUM(A1)"]]
    expected = tenfold.load("model.npz").predict({"user": ["ann", "bob"], "item": ["=1+1", "new"]})
    assert [float(row[3]) for row in rows] == expected.tolist()
    report = command("table recommend model.npz --given user=bob --along item")
    assert [entry["key"] for entry in report["recommendations"]] == ["007"]
    assert command("info model.npz")["format"] == "table"
    assert "write over" in command("table predict model.npz pairs.csv -o pairs.csv", fails=True)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (CLEAN_CSV.replace("4.5", '"1,234"').encode(), "line 2: rating is '1,234'"),
        (CLEAN_CSV.replace("4.5", "4,5").encode(), "line 2: expected 3 cells"),
        (CLEAN_CSV.replace("rating", "stars").encode(), "no header with the columns"),
        (CLEAN_CSV.encode("utf-16"), "--encoding"),
    ],
)
def test_command_names_the_cause_of_an_unreadable_file(command, content, expected_message):
    Path("in.csv").write_bytes(content)
    assert expected_message in command(FIT, fails=True)


def test_keys_match_as_data_frame_libraries_write_them():
    times = [datetime.datetime(2024, 1, 1), datetime.datetime(2024, 1, 1, 12)]
    frame = {"time": times * 2, "id": [1, 1, 1000, 1000], "value": range(4)}
    model = tenfold.complete_table(frame, ["time", "id"], "value").model
    texts = ["2024-01-01 00:00:00", "2024-01-01T12:00:00.000000", "2024-01-01T12:00:01"]
    indices = model.find_indices({"time": texts, "id": ["1.0", "1000.0", "1.000"]})
    assert indices.tolist() == [[0, 0], [1, 1], [2, 2]]


def test_index_levels_and_masked_arrays_are_columns(model):
    frame = generate_ratings(row_count=20)
    indexed = pytest.importorskip("pandas").DataFrame(frame).set_index(KEYS)
    np.testing.assert_array_equal(model.predict(indexed), model.predict(frame))
    masked = {"user": ["u1"] * 2, "item": np.ma.masked_equal([3, 4], 4)}
    np.testing.assert_array_equal(
        model.predict(masked), model.predict(masked | {"item": [3, None]})
    )


@pytest.mark.parametrize(
    ("cells", "decimal"),
    [
        (["-1,250.5", "2,000,000", "0.125"], None),
        (["-1.250,5", "2.000.000", "0,125"], None),
        (["−1\xa0250,5", "2 000 000", "0,125"], None),
        (["-1250,5", "2.000.000", "0,125"], ","),
    ],
)
def test_thousands_separators_are_read_where_the_decimal_mark_is_certain(cells, decimal):
    table = TextTable(Path("in.csv"), ["value"], [[cell] for cell in cells], [2, 3, 4])
    assert table.parse_numbers("value", decimal) == [-1250.5, 2e6, 0.125]
    for cell in ("1,25,000.5", "0,125.5", "1 25"):
        with pytest.raises(ValueError, match="line 2"):
            table._replace(rows=[[cell]], line_numbers=[2]).parse_numbers("value")
