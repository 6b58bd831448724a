"""Makes the tables and charts of docs/performance.md and performance-nets.md from the data files."""

import csv
import re
from pathlib import Path

from benchmarks import pages

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
_BY_PEER = ("{device}: {work}", "{peer}")
_SMALL = r".*: (?!alpha|ReLU|bias \+ dropout).*, (64 x 512|4096 x 768|2\^13|2\^15) / torch"
_STEPS = r"(GPU: (MLP 256|\w+ 650)|CPU: (\w+ (16|128|650)|MLP 64, batch 16|MLP 256, batch 64|(RNN|Attention) 512))\b.*"
TABLES = {
    "large": ("functional", r".*: (2\^2[07] (bfloat16|float32), forward.*|dropout2d, 256 .*) / .*", *_BY_PEER),
    "small": ("sizes", _SMALL, "{form}", "{device}, {case}"),
    "fused": ("fused", r"(GPU: .*, with backward|CPU: .*) / .*", "{form}", "{device}, {peer}"),
    "attention": ("attention", r"(?!.*, peak /).* / torch.*", *_BY_PEER),
    "models": ("models", r".*: (nn\.|Compiled.*fused attention /).*", *_BY_PEER),
    "nets": ("training convnets", r".* / (torch|Caffe2.*)", *_BY_PEER),
    "steps": ("nets", _STEPS, *_BY_PEER),
    "memory": ("memory", r".*", "{case}", "{peer}"),
    "processes": ("scaling", r".* / (?!torch, one).*", "{work}", "{peer}"),
}
"""For each: its suites, a pattern that picks results by "device: work / peer", and the names of a result's row and
column. `form` and `case` are the work's name before and after its last comma."""
_ON_THE_NETS_PAGE = ("nets", "steps", "memory")
Ratios = dict[str, dict[str, float]]


def _select(name: str, folder: Path) -> tuple[Ratios, str]:
    """A table's ratios by row and column, and the machines that they come from."""
    suites, pattern, row, column = TABLES[name]
    ratios: Ratios = {}
    machines: dict[str, dict[str, None]] = {}
    for kind, device in (("cuda", "GPU"), ("cpu", "CPU")):
        for path in filter(Path.exists, (folder / f"{suite}-{kind}.csv" for suite in suites.split())):
            for each in csv.DictReader(path.read_text().splitlines()):
                if re.fullmatch(pattern, f"{device}: {each['work']} / {each['peer']}"):
                    form, _, case = each["work"].rpartition(", ")
                    fields = {**each, "device": device, "form": form, "case": case}
                    ratios.setdefault(row.format(**fields), {})[column.format(**fields)] = float(each["ratio"])
                    machines.setdefault(each["machine"], {})[f"`{path.name}`"] = None
    return ratios, " ".join(f"{', '.join(files)}: {machine}." for machine, files in machines.items())


def _draw(ratios: Ratios, columns: list[str], path: Path) -> None:
    from matplotlib.figure import Figure  # Here, since a machine that only measures need not have it.

    figure = Figure(figsize=(9, 1.2 + 0.17 * sum(len(row) + 1 for row in ratios.values())), layout="constrained")
    axes, ticks, bars, top = figure.subplots(), [], {}, 0
    for row in ratios.values():
        ticks.append(top + (len(row) - 1) / 2)
        for place, (column, ratio) in enumerate(row.items(), top):
            bars[column] = axes.barh(place, ratio - 1, left=1, color=f"C{columns.index(column)}")
            axes.bar_label(bars[column], [f"{ratio:.2f}"], padding=3, fontsize=8)
        top += len(row) + 1
    axes.set_xscale("log", base=2)
    axes.set(xlabel="The peer's result divided by ours (right of 1 is better)", ylim=(top - 1, -1))
    axes.set_xlim(axes.dataLim.xmin / 1.25, axes.dataLim.xmax * 1.4)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(ticks, list(ratios), fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    figure.legend([bars[c][0] for c in columns], columns, loc="outside upper right", ncols=5, fontsize=8, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def _tax_table(folder: Path) -> str:
    """Empty if there are no results."""
    rows, machines = [], dict[str, None]()
    for kind, device in (("cuda", "GPU"), ("cpu", "CPU")):
        path = folder / f"tax-{kind}.csv"
        results = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
        plain = {each["work"]: float(each["theirs"]) for each in results if each["peer"] != "torch"}
        taxes = {
            each["work"]: [f"{float(each[who]) / plain[each['work']]:.2f}x" for who in ("theirs", "ours")]
            for each in results
            if each["peer"] == "torch"
        }
        for work in (each for each in taxes if not each.endswith(", peak")):
            rows.append([f"{device}: {work}", *taxes[work], *taxes.get(f"{work}, peak", ["", ""])])
        machines.update({f"{device}: {each['machine']}.": None for each in results})
    heads = ["Model", "Time, torch", "Time, ours", "Memory, torch", "Memory, ours"], ["---", *["--:"] * 4]
    return f"{pages.table([*heads, *rows])}\n\n{' '.join(machines)}" if rows else ""


def nets_page(page: Path) -> Path:
    return page.with_stem(f"{page.stem}-nets")


def publish(folder: Path, page: Path) -> None:
    """A table with no results in the folder is left as it is. The README beside `docs` repeats the tax."""
    if tax := _tax_table(folder):
        readme = page.parent.parent / "README.md"
        for each in (page, readme) if page.parent.name == "docs" and readme.exists() else (page,):
            pages.publish("tax", tax, each)
    for name in TABLES:
        ratios, machines = _select(name, folder)
        if columns := list(dict.fromkeys(column for row in ratios.values() for column in row)):
            cells = [[work, *(f"{row[c]:.2f}x" if c in row else "" for c in columns)] for work, row in ratios.items()]
            table = pages.table([["Work", *columns], ["---", *["--:"] * len(columns)], *cells])
            _draw(ratios, columns, page.parent / "charts" / f"{name}.png")
            text = f"{table}\n\n![The table as a chart](charts/{name}.png)<br>{machines}"
            pages.publish(name, text, nets_page(page) if name in _ON_THE_NETS_PAGE else page)
