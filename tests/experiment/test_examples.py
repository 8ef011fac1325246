import numpy as np
import pytest

from entrenar_jax.data.adult import load_adult
from entrenar_jax.errors import EntrenarError
from entrenar_jax.experiment import examples
from entrenar_jax.experiment.examples import encode, load_examples


@pytest.fixture(scope="module")
def adult():
    return load_adult()


def rows(table, selection):
    return {name: cells[selection] for name, cells in table.items()}


def test_a_row_is_encoded_the_same_alone_as_among_others(adult, adult_config):
    data = adult_config().data
    together = encode(rows(adult[0], slice(200)), data)
    for index in range(0, 200, 7):
        alone = encode(rows(adult[0], slice(index, index + 1)), data)
        np.testing.assert_array_equal(alone.features[0], together.features[index])
        assert alone.label[0] == together.label[index]


def test_the_shipped_config_spells_every_category_as_the_data_does(adult, adult_config):
    for name, column in adult_config().data.columns.items():
        if column.categories:
            assert set(column.categories) == set(adult[0][name]) - {"?"}


@pytest.mark.filterwarnings("error")
def test_a_training_row_of_nonsense_causes_no_message(adult, adult_config, monkeypatch, capsys):
    nonsense = dict.fromkeys(adult[0], ("nonsense",))
    monkeypatch.setitem(examples._DATA_SETS, "adult", lambda: (nonsense, adult[1]))
    train, _ = load_examples(adult_config().data)
    assert np.isfinite(train.features).all()
    assert train.label.tolist() == [2]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.columns.agee.bounds=[0, 1]", "no column 'agee'. Did you mean age"),
        ("data.label.column=incme", "no column 'incme'. Did you mean income"),
        ("data.label.classes=['<=50K', '>50k']", "has the label '>50K'"),
        ("data.columns.sex={bounds: [0, 1]}", "no test row holds a number"),
        ("data.columns.sex.categories=[female, male]", "check the spelling"),
    ],
)
def test_a_config_that_does_not_fit_the_test_rows_is_refused(adult_config, override, message):
    with pytest.raises(EntrenarError, match=message):
        load_examples(adult_config(override).data)
