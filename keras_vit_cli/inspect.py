"""Draw where a model looks in photos, and what its first layers have learned."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from keras_vit_cli import image_flags, messages, model_flags, output
from keras_vit_cli.data_flags import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", metavar="PHOTO", help="image files or folders")
    add("--out", required=True, metavar="DIR", help="the folder for the figures")
    output.add_overwrite_argument(parser)
    model_flags.add_model_arguments(parser)
    add(
        "--class",
        dest="classes",
        action="append",
        metavar="CLASS",
        help="the name or index of a class to draw a heat map for; may be repeated (default: each photo's "
        "best class)",
    )
    add("--renormalize", action="store_true", help="leave attention to the class token out of the distances")
    add_flags(
        parser,
        vit=(str, "the name of one ViT, in a model that holds several"),
        format=(("png", "jpg", "svg", "pdf"), "the figures' file format (default: %(default)s)"),
        max_figures=(int, "the most photos to draw; attention distances use all (default: %(default)s)"),
    )
    parser.set_defaults(format="png", max_figures=16)


def check(args: argparse.Namespace) -> None:
    image_flags.check_paths(args.images)


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    import keras_vit as kv
    from keras_vit import inspection
    from keras_vit._utils.checks import whole_number
    from keras_vit._utils.text import counted
    from keras_vit.inspection import plots
    from keras_vit.models.graph.lookup import has_layer
    from keras_vit.storage.outputs import Output, is_ours

    plots.new_figure(1, 1)  # A missing matplotlib is reported before the download.
    out = Path(args.out).expanduser()
    # The figures of an earlier call are not photos.
    sources = (Path(str(source)) for source, _ in kv.data.iter_images(args.images))
    photos = [str(x) for x in sources if x.parent.resolve() != out.resolve() or not is_ours(x, plots.PURPOSE)]
    if not photos:
        raise ValueError(f"{args.out} holds only figures; pass photos.")
    drawn = photos[: whole_number("--max_figures", args.max_figures, minimum=0)]
    # The number keeps apart photos of one name.
    stems = ("".join(x if x.isprintable() else "_" for x in Path(photo).stem[:50]) for photo in drawn)
    names = [f"{number}_{stem}_attention" for number, stem in enumerate(stems, 1)]
    files = [f"{name}.{args.format}" for name in (*names, "filters", "positions", "distances")]
    Output(out, files, plots.PURPOSE, args.overwrite, photos)  # Each figure then appears as it is drawn.
    model_flags.expect_no_head()
    model = model_flags.open_model(args)
    if not args.quiet:
        messages.say(f"Found {counted(len(photos), 'image')}, and drawing {len(drawn):,}.")
    is_vit = has_layer(model, kv.layers.TransformerBlock)
    white = kv.models.describe(model).input.preprocessing.pixel_max
    result: dict[str, Any] = {"figures": [], "photos": []}

    def write(figure: Any, name: str) -> str:
        plots.save(figure, path := out / f"{name}.{args.format}", overwrite=args.overwrite)
        result["figures"].append(str(path))
        if not args.json:
            tqdm.write(output.printable(path))
        return str(path)

    for photo, name in zip(tqdm(drawn, unit="photo", disable=args.quiet, leave=False), names, strict=True):
        grids = _maps(model, photo, is_vit, args)
        maps = {title: inspection.on_photo(model, photo, grid) for title, grid in grids.items()}
        path = write(plots.overlay(photo, maps, Path(photo).name, pixel_max=white), name)
        listed = {title: grid.tolist() for title, grid in grids.items()}
        result["photos"].append({"source": photo, "figure": path, "maps": listed})
    write(plots.filters(inspection.filter_components(model, vit=args.vit)), "filters")
    if is_vit:
        if inspection.encoder.encoder_of(model, args.vit).positions is not None:
            write(plots.positions(inspection.position_similarity(model, vit=args.vit)), "positions")
        stream = tqdm(photos, unit="photo", disable=args.quiet, leave=False)
        distances = inspection.attention_distance(model, stream, renormalize=args.renormalize, vit=args.vit)
        write(plots.distances(distances), "distances")
        result["attention_distance"] = distances.tolist()
    if args.json:
        output.print_json(result)


def _maps(model: Any, photo: str, is_vit: bool, args: argparse.Namespace) -> dict[str, Any]:
    """The photo's maps by title: the rollout of a ViT, and the classes of a classifier."""
    import keras_vit as kv
    from keras_vit._utils.text import percent

    maps = {}
    if is_vit:
        maps["attention rollout"] = kv.inspection.attention_rollout(model, photo, vit=args.vit)[0]
    described = kv.models.describe(model)
    names = described.class_names or ()
    wanted: dict[str, str | int] = {
        text: int(text) if text.isdecimal() and text not in names else text for text in args.classes or ()
    }
    if not wanted and described.output not in ("features", "values", "maps"):
        index, name, score = kv.classify(model, photo, top=1)[0].top[0]
        wanted = {f"{name.split(', ')[0]} ({percent(min(score, 0.99999), 0)})": index}
    for title, each in wanted.items():
        maps[f"class: {title}"] = kv.inspection.class_map(model, photo, each, vit=args.vit)[0]
    return maps
