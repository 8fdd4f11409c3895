"""Puts the candidate's file together: formula, constants, kernels, and the task's own class with a new `forward`."""

from __future__ import annotations

import ast
import copy
import inspect
import json
import re
import sys
import textwrap

from autokernel.errors import CannotLower
from autokernel.fuser.forward import Forward, refusal

_LONGEST_FORMULA = 40
_REFUSE = """def refuse():
    raise ValueError("This kernel was written for other shapes, strides, dtypes or settings.")"""
_LAID_OUT = '''def laid_out(x, strides):
    """`x`, copied only if its order in memory is not the one that the kernel reads."""
    if x.stride() == strides or all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides)):
        return x
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)'''
_OWN_NAMES = frozenset(("TUNE", "CONSTANTS", "refuse", "laid_out", "tl", "ModelNew"))


def _mentioned(node: ast.AST) -> set[str]:
    return {
        part.id if isinstance(part, ast.Name) else part.attr
        for part in ast.walk(node)
        if isinstance(part, ast.Name | ast.Attribute)
    }


def _defined(statement: ast.stmt) -> set[str]:
    """The global names that a statement binds, or whose objects it changes."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    names: set[str] = set()
    for part in ast.walk(statement):
        if isinstance(part, ast.alias):
            names.add((part.asname or part.name).partition(".")[0])
        elif isinstance(part, ast.FunctionDef | ast.ClassDef):
            names.add(part.name)
        elif isinstance(part, ast.Name | ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
            names |= {inner.id for inner in ast.walk(part) if isinstance(inner, ast.Name)}
    return names


class Skeleton:
    """What the candidate keeps of the task's file: `Model` without its `forward`, and all that this needs."""

    def __init__(self, source: str, signature: inspect.Signature) -> None:
        body = [
            statement
            for statement in ast.parse(source).body
            if "__main__" not in ast.unparse(getattr(statement, "test", ast.Pass()))
        ]
        defining = [statement for statement in body if "Model" in _defined(statement)]
        if len(defining) == 1 and isinstance(defining[0], ast.ClassDef):
            self.model = defining[0]
            body.remove(self.model)
            for name in ast.walk(self.model):
                if isinstance(name, ast.Name) and name.id == "Model":
                    name.id = "ModelNew"
        else:
            self.model = ast.ClassDef(**vars(ast.parse("class ModelNew(Model): pass").body[0]))
        self.model.name = "ModelNew"
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        self.parameters = "self, " + str(inspect.Signature(bare))[1:-1]
        self._drop_unused_methods()
        needed, kept = _mentioned(self.model) | {"*", "annotations"}, set()
        while new := [each for each in body if each not in kept and _defined(each) & needed]:
            kept.update(new)
            needed = needed.union(*map(_mentioned, new))
        self.statements = [each for each in body if each in kept]
        self.names = set[str]().union(*map(_defined, self.statements))
        if clashes := self.names & _OWN_NAMES:
            raise CannotLower(f"Its constructor needs the name {min(clashes)}, which the kernel's file uses.")

    def _drop_unused_methods(self) -> None:
        methods = {each.name: each for each in self.model.body if isinstance(each, ast.FunctionDef)}
        only_forward = _mentioned(methods["forward"]) if "forward" in methods else set()
        others = [each for each in self.model.body if each is not methods.get("forward")]
        only_forward -= set[str]().union(*map(_mentioned, others))
        unused = [each for name, each in methods.items() if name in only_forward and not each.decorator_list]
        self.model.body = [each for each in others if each not in unused and not isinstance(each, ast.Pass)]
        if ast.get_docstring(self.model) is not None:
            del self.model.body[0]

    def with_forward(self, body: list[str], settings: list[str]) -> str:
        empty = copy.copy(self.model)
        empty.body = []
        header = ast.unparse(empty)
        members = {getattr(each, "name", id(each)): ast.unparse(each) for each in self.model.body}
        if settings:
            inherited = "def __init__(self, *args, **kwargs):\n    super().__init__(*args, **kwargs)"
            members["__init__"] = "\n    ".join([members.get("__init__", inherited), *refusal(settings)])
        members["forward"] = "\n    ".join([f"def forward({self.parameters}):", *body])
        return f"{header}\n" + textwrap.indent("\n\n".join(members.values()), "    ")


def _import_order(line: str) -> int:
    """The standard library first and autokernel last. The sort is stable, so the task's own order stands."""
    package = line.split()[1].partition(".")[0]
    return 0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2 + (package == "autokernel")


def assemble(skeleton: Skeleton, forward: Forward, language: str) -> str:
    kernels, formula = forward.kernels, forward.formula
    formula = formula[:_LONGEST_FORMULA] + ["..."] * (len(formula) > _LONGEST_FORMULA)
    docstring = (
        f'"""Fused in {language}:\n\n' + textwrap.indent("\n".join(formula).replace("\\", "/"), "    ") + '\n"""'
    )
    model = skeleton.with_forward(forward.lines, forward.trace.settings)
    kept = [(isinstance(each, ast.Import | ast.ImportFrom), ast.unparse(each)) for each in skeleton.statements]
    imports = [*["import math"] * ("math." in model), "import torch", *(text for is_import, text in kept if is_import)]
    imports += [text for kernel in kernels for text in kernel.imports]
    tune = {name: options for kernel in kernels for name, options in kernel.tune.items()}
    constants = (
        "TUNE = {\n" + "".join(f'    "{name}": {json.dumps(options)},\n' for name, options in tune.items()) + "}"
    )
    constants += "\nCONSTANTS = {name: options[0] for name, options in TUNE.items()}"
    if re.search(r"\baten\.", "\n".join(forward.lines)):
        constants += "\naten = torch.ops.aten"
    parts = [
        "\n\n".join([docstring, "\n".join(sorted(dict.fromkeys(imports), key=_import_order)), constants]),
        *{name: text for kernel in kernels for name, text in kernel.shared.items()}.values(),
        *(kernel.definition for kernel in kernels),
        _REFUSE,
        *[_LAID_OUT] * ("laid_out(" in model),
        *(text for is_import, text in kept if not is_import),
        model,
    ]
    return "\n\n\n".join(parts) + "\n"
