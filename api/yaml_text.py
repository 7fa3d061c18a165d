"""YAML as people save and paste it. Values stay text, for the settings' own types to read."""

import re
from typing import Any, ClassVar

import yaml


def plain_key(key: str) -> str:
    return re.sub(r"[-_ ]", "", key.lower())


class _Loader(yaml.SafeLoader):
    # YAML's own guesses would turn the revision 1.10 into 1.1, and the port 0700 into 448.
    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would let the last of two equal keys win."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if (name := plain_key(key.value)) in seen:
                    raise ValueError(f"{key.value} is given twice (line {key.start_mark.line + 1})")
                seen.add(name)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def read_yaml(text: str) -> Any:
    """Raises a ValueError that names the line."""
    text = re.sub(r"(?m)^```\w*\r?$", "", text.replace("\xa0", " "))
    text = re.sub(r"(?m)([:-] +)[“‘„]([^\n'“”‘’]*)[”’“](?=\s*(?:#|$))", r"\1'\2'", text)  # a word processor's quotes
    if not re.search(r"(?m)^\t* +[^\s#]", text):  # beside spaces, a tab's depth would be a guess
        text = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)
    text = re.sub(r"(?m)(?<=[:-])\t+|[ \t]+(?=\r?$)|(?<=\S) *\t[ \t]*(?=#)", " ", text)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        cause = ", ".join(filter(None, (error.context, error.problem)))  # either alone may be half a sentence
        if "'\\t'" in cause:
            cause = "indent with spaces or with tabs, not both"
        raise ValueError(f"line {line}: {cause}") from None
    except yaml.YAMLError:
        raise ValueError("it is not text") from None
