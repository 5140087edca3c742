"""`fusedops run`: a training script, in this process, with every trainer that it builds patched.

The script imports torch and transformers itself, since it may first set variables that they read.
"""

import argparse
import atexit
import builtins
import functools
import importlib.util
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import fusedops
from fusedops import registration
from fusedops.cli.options import RECIPES

_KINDS = {
    "mlp": "gated MLPs",
    "rope": "rotary embeddings",
    "norm": "norms",
    "moe": "experts",
    "loss": "the head and the loss",
    "attention": "attention, and padding",
    "unpad": "padding",
    "delta_rule": "the delta rule and the convolution of hybrid models",
}
_NO_TRAINER = (
    "the script built no transformers.Trainer in this process. In a loop of your own, call "
    "`fusedops.patch(model)`. A launcher goes first, as in `torchrun -m fusedops run train.py`"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    add = parser.add_argument
    for kind, what in _KINDS.items():
        add("--no-" + kind.replace("_", "-"), dest=kind, action="store_false", help=f"leave {what} to the model")
    add("--graphs", action="store_true", help="replay the layers from CUDA graphs")
    add("--fp8", choices=RECIPES, metavar="RECIPE", help=f"multiply in FP8: {', '.join(RECIPES)}")
    add("--optimizer", action="store_true", help="use fusedops.optim.AdamW in place of the trainer's AdamW")
    add("--strict", action="store_true", help="stop at a block or a call that cannot be fused")
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="the script or module, and its arguments")
    parser.set_defaults(error=parser.error)


def run(args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not any(program[:1]):
        args.error("give a script, or -m and a module")
    sys.argv = [program[0], *([] if args.local_rank is None else [f"--local_rank={args.local_rank}"]), *program[1:]]
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = os.getcwd() if args.is_module else str(Path(program[0]).resolve().parent)
    # Only the top package is looked for, which imports nothing.
    if not (importlib.util.find_spec(program[0].split(".")[0]) if args.is_module else os.path.isfile(program[0])):
        args.error(f"there is no {'module' if args.is_module else 'file'} {program[0]}")
    trainers = _Trainers(args)
    registration.when_imported({"transformers.trainer"}, trainers.watch)
    atexit.register(trainers.print_summary, os.getpid())  # after the script's own handlers and threads
    # For good, unlike `runpy.run_path`'s: those handlers and threads may pickle the script's classes.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if args.is_module:
        runpy._run_module_as_main(program[0])  # type: ignore[attr-defined]
    else:
        main.__file__ = path = os.path.abspath(program[0])
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    return 0


class _Trainers:
    """Patches each trainer when its outermost constructor returns. One report serves them all."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.options: Any = None
        self.report: Any = None
        self.being_built: set[int] = set()
        self.notice = _NO_TRAINER  # for when nothing has been patched
        self.is_first_rank = os.environ.get("RANK", "0") == "0"

    def watch(self, module: ModuleType) -> None:
        def init_subclass(kind: type, **options: Any) -> None:
            super(module.Trainer, kind).__init_subclass__(**options)  # type: ignore[misc]
            self.wrap_constructor(kind)

        self.wrap_constructor(module.Trainer)
        module.Trainer.__init_subclass__ = classmethod(init_subclass)

    def wrap_constructor(self, kind: Any) -> None:
        own = vars(kind).get("__init__")

        @functools.wraps(kind.__init__)
        def construct(trainer: Any, /, *args: Any, **kwargs: Any) -> None:
            is_outermost = id(trainer) not in self.being_built
            self.being_built.add(id(trainer))
            try:
                (super(kind, trainer).__init__ if own is None else own.__get__(trainer))(*args, **kwargs)  # type: ignore[misc]
            finally:
                if is_outermost:
                    self.being_built.remove(id(trainer))
            if is_outermost and "callback_handler" in vars(trainer):  # A subclass may run Trainer's own later.
                self.patch(trainer)

        kind.__init__ = construct

    def patch(self, trainer: Any) -> None:
        from fusedops.hf.core import patch_of
        from fusedops.hf.pickles import Options
        from fusedops.hf.trainers.patch import TrainerPatch

        if self.options is None:
            recipe = self.args.fp8 and getattr(fusedops.fp8, RECIPES[self.args.fp8])()
            self.options = Options.of(
                {kind: getattr(self.args, kind) for kind in (*_KINDS, "graphs")}, recipe, self.args.strict
            )
        self.is_first_rank = trainer.is_world_process_zero()
        earlier = {getattr(patch_of(each), "options", None) for each in trainer.model.modules()}
        if earlier <= {None, self.options}:
            patch = TrainerPatch(self.options, self.report, logs_report=False, selects_optimizer=self.args.optimizer)
            self.report = patch.install(trainer)
        else:  # The script may need its own options, such as `unpad=False`.
            self.notice = "the script has patched its model itself, with other options"

    def print_summary(self, process: int) -> None:
        if os.getpid() != process or not self.is_first_rank:  # The script may have forked.
            return
        if self.report is None:
            print(f"fusedops run: nothing was patched, as {self.notice}.", file=sys.stderr)
            return
        verdict = "" if any(self.report.counts.values()) else " nothing was patched, as no block was recognised."
        print(f"fusedops run:{verdict}\n{self.report}", file=sys.stderr)
