"""One panel for each workload, one pair of bars for each number of clients."""

from matplotlib.figure import Figure

PANELS = {
    "records": ("Records from text", "valid_per_s", "valid answers a second"),
    "tools": ("One call, 20 tools", "valid_per_s", "valid answers a second"),
    "agent": ("Agent, 4 turns", "valid_per_s", "valid answers a second"),
    "plain": ("Plain text", "tokens_per_s", "tokens a second"),
}
COLOURS = {"wholeturn": "#1f6fb4", "llama.cpp": "#b0b0b0"}
BAR_WIDTH = 0.4


def draw(results, path):
    figure = Figure(figsize=(12, 3.3), layout="constrained")
    legend = {}
    for axes, (workload, (title, measure, unit)) in zip(figure.subplots(1, 4), PANELS.items(), strict=True):
        counts = sorted(int(name.split("/")[1]) for name in results if name.startswith(f"{workload}/"))
        for place, count in enumerate(counts):
            for side, (server, colour) in enumerate(COLOURS.items()):
                if figures := results[f"{workload}/{count}"].get(server):
                    left = place + (side - 0.5) * BAR_WIDTH
                    legend[server] = axes.bar(left, figures[measure], BAR_WIDTH, color=colour)
                    axes.bar_label(
                        legend[server], fmt="{:.0f}" if workload == "plain" else "{:.2f}", fontsize=9
                    )
        axes.set(title=title, xlabel="clients", ylabel=unit, xticks=range(len(counts)), xticklabels=counts)
        axes.margins(y=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
