"""Two contracts for import-linter, which `pyproject.toml` names. Imports inside functions count too."""

from graphlib import CycleError, TopologicalSorter

from importlinter import Contract, ContractCheck, output

PACKAGE = "fabric_compat"


def list_imports(graph):
    modules = {module for module in graph.modules if module.startswith(f"{PACKAGE}.")}
    return {module: graph.find_modules_directly_imported_by(module) & modules for module in sorted(modules)}


class ListsProblems(Contract):
    def check(self, graph, verbose):
        problems = list(self.find_problems(list_imports(graph)))
        return ContractCheck(kept=not problems, metadata={"problems": problems})

    def render_broken_contract(self, check):
        for problem in check.metadata["problems"]:
            output.print_error(problem)


class NoCircles(ListsProblems):
    def find_problems(self, imports):
        try:
            TopologicalSorter(imports).prepare()
        except CycleError as error:
            yield " -> ".join(reversed(error.args[1]))


class PrivateModulesStayInTheirPackage(ListsProblems):
    def find_problems(self, imports):
        for importer, modules in imports.items():
            for module in sorted(modules):
                if "._" in module and module.split(".")[1] != importer.split(".")[1]:
                    yield f"{importer} imports {module}. Drop the underscore from a module that other packages need."
