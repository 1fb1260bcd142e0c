"""Prints the licences of the crates that are linked into the program, as those licences ask of a binary."""

import json
import re
import subprocess
from pathlib import Path

LICENCE_FILE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def cargo(words: str) -> str:
    return subprocess.run(["cargo", *words.split(), "--locked"], stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    tree = cargo("tree --package gpuyard --edges normal,no-proc-macro --prefix none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    crates_by_text: dict[str, list[str]] = {}
    for crate in json.loads(cargo("metadata --format-version 1 --filter-platform host-tuple"))["packages"]:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in linked:
            folder = Path(crate["manifest_path"]).parent
            files = [file for file in sorted(folder.iterdir()) if LICENCE_FILE.match(file.name) and file.is_file()]
            stated = f"{crate['license']}, with no text in the crate; see {crate['repository']}"
            for text in [file.read_text(errors="replace").strip() for file in files] or [stated]:
                crates_by_text.setdefault(text, []).append(f"{crate['name']} {crate['version']}")
    print("gpuyard contains these crates, under these licences.")
    for text, crates in crates_by_text.items():
        print(f"\n{'=' * 80}\n{', '.join(crates)}\n\n{text}")


if __name__ == "__main__":
    main()
