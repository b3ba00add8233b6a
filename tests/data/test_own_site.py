"""A site's data from a function, a DataFrame or a Dataset."""

import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

import fedopt
from fedopt.config.resolve import resolve
from fedopt.data.own_site import open_own_site
from fedopt.data.sites import Misfit
from tests.data.helpers import everything, load
from tests.support import random_clients

TABLE = {"name": "table", "label": "y"}
QUERY = """
import sqlite3
import pandas as pd

def rows():
    counting = "with recursive n(i) as (select 1 union all select i + 1 from n where i < 60)"
    return pd.read_sql(f"{counting} select i * 0.37 as x, i % 2 as y from n", sqlite3.connect(":memory:"))
"""


def opened(data, given):
    return open_own_site(resolve({"data": data}).data, given, "north", 0)


def test_a_query_gives_the_rows_that_its_file_would(tmp_path):
    (tmp_path / "site.py").write_text(QUERY)
    pd.DataFrame({"x": [n * 0.37 for n in range(1, 61)], "y": [1, 0] * 30}).to_csv(
        tmp_path / "t.csv", index=False
    )
    sites = [
        opened(TABLE, given)
        for given in (f"{tmp_path}/site.py:rows", tmp_path / "t.csv", lambda: tmp_path / "t.csv")
    ]
    description = resolve({"data": TABLE}).data.agree({"north": sites[0].summary()})
    for site in sites[1:]:
        torch.testing.assert_close(
            *(everything(own.split(description).train)[:2] for own in (site, sites[0]))
        )


def test_sites_with_datasets_agree_on_what_a_simulation_describes():
    (a, b, test), source = random_clients([9, 7, 5]), resolve({"data": "python"}).data
    test = test[0], test[1] + 2
    sites = {
        "a": opened("python", lambda: {"train": TensorDataset(*a), "test": test}),
        "b": opened("python", b),
    }
    description = source.agree({name: site.summary() for name, site in sites.items()})
    simulated = load(data={"name": "python", "clients": [a, b], "local_test": [test, None]})
    assert description.dump() == simulated.description.dump() and sites["a"].examples == 14
    own = sites["a"].split(description)
    torch.testing.assert_close((everything(own.train)[:2], everything(own.test)[:2]), (a, test))


@pytest.mark.parametrize(
    ("data", "given", "message"),
    [
        (TABLE, random_clients([4])[0], "takes files or a DataFrame, and the site gives a Dataset"),
        ("npz", pd.DataFrame({"y": [1]}), "takes files, and the site gives a DataFrame"),
        ("python", "rows.csv", "takes a Dataset or arrays, and the site gives files"),
    ],
)
def test_the_wrong_kind_of_data_is_named_to_the_server(data, given, message):
    with pytest.raises(Misfit) as caught:
        opened(data, given)
    assert message in caught.value.public


@pytest.mark.parametrize(
    ("function", "message"), [(lambda: {}["secret"], "KeyError"), (lambda: None, "None")]
)
def test_a_functions_failure_stays_at_the_site(function, message):
    with pytest.raises(fedopt.InputError, match=message) as caught:
        opened(TABLE, function)
    assert not isinstance(caught.value, Misfit | fedopt.SettingsError)
