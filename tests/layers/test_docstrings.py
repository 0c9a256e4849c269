"""The docstrings whose example stands alone, against their layers."""

import inspect
import re
import textwrap

import keras
import pytest

import keras_vit
from keras_vit import layers
from keras_vit.layers.initializers import blank_weights

pytestmark = pytest.mark.one_backend


@pytest.mark.parametrize("name", [n for n in layers.__all__ if "keras.Input" in getattr(layers, n).__doc__])
def test_the_docstring_has_every_argument_and_its_example_gives_the_stated_shape(name):
    kind = getattr(layers, name)
    text = inspect.cleandoc(kind.__doc__)
    arguments = set(inspect.signature(kind.__init__).parameters) - {"self", "args", "kwargs"}
    assert arguments <= set(re.findall(r"^    (\w+):", text, re.MULTILINE))
    example = textwrap.dedent(re.search(r"Example:\n +```python\n(.*)\n +```", text, re.DOTALL)[1])
    steps, _, last = example.rpartition("\n")
    names = {"keras": keras, "kv": keras_vit}
    with blank_weights():
        exec(steps, names)
        assert str(eval(last, names).shape) == last.partition("# ")[2]
