"""Adds to a library's function without replacing it.

A wrapper would be seen. PyTorch knows its functions by identity, a warning names its caller's line, and a traceback
shows every frame. So the function is compiled again from its own source, with its body inside a `with`, and is given
that code. It keeps its identity, signature, file and line numbers, and calls pass through no frame of ours.
"""

from __future__ import annotations
import __future__

import ast
import copy
import inspect
import linecache
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

Span = Callable[..., AbstractContextManager[Any]]


def surround(function: Any, span: Span, *arguments: str, unless: Callable[[], bool] = bool) -> None:
    """Has `function` run inside `with span(*arguments)`, which name its own parameters.

    While `unless()` holds it runs just as it was, which is how a compiler is to trace it. This raises, and changes
    nothing, if the source isn't there or is no longer that of the function.
    """
    function = inspect.unwrap(function)
    code, span_name = function.__code__, f"_gpuyard_{span.__name__}"
    # Two names may stand for one function.
    if span_name in code.co_names:
        return
    module, definition = parse(function)
    if not set(arguments) <= set(code.co_varnames) or compile_as(module, code).co_names != code.co_names:
        raise LookupError(f"{function.__qualname__} is not as expected")

    outline = f"if {span_name}_unless(): pass\nelse:\n with {span_name}({', '.join(arguments)}): pass"
    branch: Any = ast.parse(outline).body[0]
    start = 0 if ast.get_docstring(definition, clean=False) is None else 1
    for node in ast.walk(branch):
        ast.copy_location(node, definition.body[start])
    # A name can't be declared global after the first copy has used it.
    declarations = [statement for statement in definition.body if isinstance(statement, ast.Global)]
    branch.body = [statement for statement in definition.body[start:] if statement not in declarations]
    branch.orelse[0].body = copy.copy(branch.body)
    definition.body[start:] = [*declarations, branch]

    edited = compile_as(module, code)
    function.__globals__.update({span_name: span, f"{span_name}_unless": unless})
    function.__code__ = edited


def parse(function: types.FunctionType) -> tuple[ast.Module, ast.FunctionDef]:
    """Every line keeps its number. A method gets a class around it, for `super()`."""
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)[code.co_firstlineno - 1 :]
    owner = function.__qualname__.rpartition(".")[0]
    heading = f"class {owner}:\n" if owner else "\n"
    module = ast.parse("\n" * (code.co_firstlineno - 2) + heading + "".join(inspect.getblock(lines)))
    return module, next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))


def compile_as(module: ast.Module, original: types.CodeType) -> types.CodeType:
    flags = original.co_flags & __future__.annotations.compiler_flag
    code: types.CodeType = compile(module, original.co_filename, "exec", flags, dont_inherit=True)
    while code.co_name != original.co_name:
        code = [inner for inner in code.co_consts if isinstance(inner, types.CodeType)][-1]
    return code
