"""Run where jaxagents is installed with no extras: it packs, and names what is missing."""

from pathlib import Path

import jaxagents as ja

package = Path(ja.__file__).parent
assert "site-packages" in package.parts and (package / "py.typed").exists()
steps = ja.Steps.from_flat([0] * 6, [0] * 6, [1, 2, 3, 4, 5, 6], lengths=[1, 3, 2])
assert ja.pack_history(steps, 0.5).returns.tolist() == [4.5, 8, 1, 5, 6, 4]

for library, use in {
    "gymnasium": lambda: ja.specs.to_gymnasium(ja.specs.TensorSpec(())),
    "gymnax": lambda: ja.specs.to_gymnax(ja.specs.TensorSpec(())),
    "minari": lambda: ja.data.from_minari("any-v0"),
}.items():
    try:
        use()
    except ImportError as error:
        assert f"pip install '{library}" in str(error), error
    else:
        raise AssertionError(f"{library} was not missed")
print("The bare install packs episodes.")
