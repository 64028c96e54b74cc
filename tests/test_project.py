"""The import order of the layers, and the examples and links in the docs."""

import ast
import re
import sys

import pytest
from support import BOTTOM_LAYER, ROOT, TINY_TRAIN_ARGS, get_small_bpe

# A module may import from its layer and from the layers after it.
LAYERS = [
    "cudatest",
    "main",
    "cli",
    "planning",
    "training",
    "polyopt",
    "serving",
    "objectives",
    "evaluation",
    "inspection",
    "formats",
    "inference",
    "runtime checkpoint",  # the trainer saves checkpoints, which contain the trainer's state
    "optim",
    "data",
    "nn",
    "hardware",
    "hub",
    "file_utils",
    "logging_utils",
    "errors",
    "langur_gpt",  # the package's __init__.py
    *BOTTOM_LAYER,
]
LAYER_INDICES = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
REFERENCE_LIBRARIES = {"transformers", "peft", "trl"}  # for tests and benchmarks only


def get_component_name(module_name):
    """Map `langur_gpt.data.store` to `data`, and `torch.nn` to `torch`."""
    return module_name.removeprefix("langur_gpt.").split(".")[0]


def find_imports(node, include_functions=True):
    """Yield the component name of each import under the AST `node`."""
    if isinstance(node, ast.Import):
        yield from (get_component_name(alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, f"Line {node.lineno} has a relative import. Use an absolute one."
        yield from (get_component_name(f"{node.module}.{alias.name}") for alias in node.names)
    elif include_functions or not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from find_imports(child, include_functions)


def parse_file(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def test_modules_import_no_higher_layer_and_no_reference_library():
    violations = []
    for path in [*ROOT.glob("*.py"), *ROOT.glob("langur_gpt/**/*.py")]:
        module_name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        layer_index = LAYER_INDICES[get_component_name(module_name.removesuffix(".__init__"))]
        violations += [
            f"{module_name} imports {name}"
            for name in find_imports(parse_file(path))
            if LAYER_INDICES.get(name, layer_index) < layer_index or name in REFERENCE_LIBRARIES
        ]
    assert not violations


@pytest.mark.parametrize("module_name", BOTTOM_LAYER)
def test_bottom_layer_imports_only_base_libraries_at_module_level(module_name):
    allowed = {*BOTTOM_LAYER, *sys.stdlib_module_names, "torch", "numpy", "tiktoken"}
    imported = set(find_imports(parse_file(ROOT / f"{module_name}.py"), include_functions=False))
    assert not imported - allowed


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_python_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_python_examples(page)], ids=lambda page: page.name
)
def test_documentation_examples_run(cli, book, tmp_path, page):
    (tmp_path / "tokenizer.json").write_text(get_small_bpe().state["json"], encoding="utf-8")
    cli(
        *TINY_TRAIN_ARGS,
        "--data",
        book,
        "--tokenizer",
        "tokenizer.json",
        "--max-seq-len",
        64,
        "--max-steps",
        2,
    )
    namespace = {}
    for example in find_python_examples(page):
        exec(example, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_link_targets_exist(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists(), link
