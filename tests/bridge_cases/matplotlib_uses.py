"""matplotlib 3.5, as training code used it."""

import matplotlib
import numpy as np
from matplotlib import cbook, cm
from matplotlib import pyplot as plt
from matplotlib.colors import ListedColormap
from mpl_toolkits.mplot3d import Axes3D
from recording import case, main

matplotlib.use("Agg")


@case
def get_cmap():
    own = ListedColormap(["red", "blue"], "own")
    colormaps = [cm.get_cmap(), cm.get_cmap("gist_rainbow"), cm.get_cmap(name="jet", lut=5), cm.get_cmap(own, 7)]
    return [[colormap.name, colormap.N, colormap(0.3)] for colormap in colormaps]


@case
def register_cmap():
    cm.register_cmap(cmap=ListedColormap(["red", "blue"], "classes"))
    plt.register_cmap("classes", ListedColormap(["green"]))
    found = [plt.get_cmap("classes")(0), "classes" in cm.cmap_d, cm.unregister_cmap("classes").N]
    return [found, "classes" in plt.colormaps(), cm.unregister_cmap("classes")]


@case
def tostring_rgb():
    figure = plt.figure(figsize=(3, 2), dpi=1)
    figure.figimage(np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 14)
    figure.canvas.draw()
    return list(figure.canvas.tostring_rgb())


@case
def window_title():
    canvas, titles = plt.figure().canvas, []
    # The manager of the old Agg backend had no window, and forgot the title.
    canvas.manager.set_window_title, canvas.manager.get_window_title = titles.append, titles.pop
    canvas.set_window_title("samples")
    return [canvas.get_window_title(), matplotlib.figure.Figure().canvas.get_window_title()]


@case
def gca_with_a_projection():
    figure = plt.figure()
    axes = figure.gca(projection="3d")
    is_same = figure.gca(projection="3d") is axes and plt.gca(projection="3d") is axes
    plt.figure()
    return [axes.name, is_same, plt.gca(polar=True).name]


@case
def axes3d_adds_itself():
    figure = plt.figure()
    axes = Axes3D(figure, elev=10)
    Axes3D(figure, auto_add_to_figure=False)
    is_same = [axes.w_xaxis is axes.xaxis, axes.w_yaxis is axes.yaxis, axes.w_zaxis is axes.zaxis]
    return [figure.axes == [axes], axes.elev, is_same]


@case
def parts_of_a_plot():
    axes = plt.figure().gca()
    axes.plot([1, 2], label="loss")
    tick = axes.xaxis.get_major_ticks()[0]
    shown = []
    for grid, switch in ((plt.grid, True), (axes.grid, False)):
        grid(b=switch, which="major")
        shown.append(tick.gridline.get_visible())
    handles = [handle.get_label() for handle in axes.legend().legendHandles]
    return [shown, tick.label is tick.label1, handles, cbook.mplDeprecation.__name__]


@case
def colorbar_without_axes():
    figure, (left, right) = plt.subplots(1, 2)
    plt.colorbar(cm.ScalarMappable(), fraction=0.3)
    return [len(figure.axes), left.get_position().width, right.get_position().width]


@case
def seaborn_styles():
    with plt.style.context(["seaborn", {"lines.linewidth": 7}]):
        found = [plt.rcParams["axes.facecolor"], plt.rcParams["lines.linewidth"]]
        plt.style.use("seaborn-whitegrid")
        return [found, plt.rcParams["axes.facecolor"], plt.rcParams["grid.color"]]


main()
