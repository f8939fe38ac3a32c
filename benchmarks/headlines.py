"""The figures that the README and docs/speed.md publish, and the ratios that a change must keep.

Each public function returns a table, as rows of text under a header. The numbers that are written
here are the bounds to keep, torch-radon's times, and the extremes of runs on other hosts.
"""

from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.recorded import FOLDER, Cases, Figure, cliff, printed, quotient

Table = list[tuple[str, ...]]

MISSED = "**missed**"

# Milliseconds to project and to backproject, from a separate run on the same model of card.
TORCH_RADON = {
    "parallel, 32×512²": (5.54, 6.03),
    "fan, 32×512²": (5.68, 6.04),
    "parallel, 512²": (0.25, 0.22),
    "cone, 256³": (11.5, 6.5),
    "cone, 512³": (183, 104),
}

SCRIPTS = {
    "cliffs": ("", "each operator's cost on awkward inputs"),
    "solvers": (" --gpu", "each method's iterations and time on six problems, and PyProximal's"),
    "solver_costs": (" --large", "a solve's memory, and the time to plan it"),
    "first_calls": ("", "first solves and first calls of graphs, with empty caches"),
    "dask_scaling": (" --gpu", "the Dask operators' time and memory, from one volume to ten"),
    "dask_solve": (" --gpu", "a solve in eight chunks, beside the whole solve"),
}


class Race(NamedTuple):
    """A job that we and a peer both do."""

    job: str
    peer: str
    benchmark: str
    pattern: str  # of its cases' names
    hosts: tuple[float, float] | None = None  # the extremes of the speed-up, if the host bounds it
    has_memory: bool = True  # False where the peer's memory is not seen

    def cases(self) -> Cases:
        return Cases(self.benchmark, self.pattern)

    def speed_up(self) -> Figure:
        figure = self.cases().speed_up()
        return figure.over_hosts(*self.hosts) if self.hosts else figure


# fmt: off
SSIM_VALUE = Race("SSIM of 5×5×1080×1920, value", "fused-ssim", "ssim", "5×5×1080×1920, value")
SSIM = Race("SSIM of 5×5×1080×1920, training", "fused-ssim", "ssim", "5×5×1080×1920, train")
SMALL_SSIM_VALUE = Race("SSIM of 1×3×1080×1920, value", "fused-ssim", "ssim", "1×3*, value")
SMALL_SSIM = Race("SSIM of 1×3×1080×1920, training", "fused-ssim", "ssim", "1×3*, train",
                  (1.6, 2.3))
ONE_THREAD = Race("the same, with autograd on one thread", "fused-ssim", "ssim", "*one thread",
                  (2.36, 3.33))
LOSS = Race("L1 + SSIM at 4K, training", "fused-ssim and torch", "ssim_losses", "*L1 + SSIM, train",
            (3.95, 5.22))
VOLUME = Race("SSIM of 256³, value and training", "fused-ssim", "ssim_losses", "1×1×256³*")
MS_SSIM = Race("MS-SSIM of 5×5×1080×1920, training", "pytorch-msssim", "ssim_losses", "*MS-SSIM*")
JAX_SSIM = Race("SSIM of 5×5×1080×1920, training in JAX", "plain `jax.jit`", "adapters",
                "*train under jit", has_memory=False)
PSNR = Race("PSNR of 16×3×1080×1920, value", "plain torch", "scores", "*, PSNR")
LUMA = Race("SSIM of the same images' luma, value", "torch, then our SSIM", "scores", "*SSIM of*")
GRID_VALUE = Race("bilateral grid at 1080p, value", "`grid_sample`", "splatting", "grid*value")
GRID = Race("bilateral grid at 1080p, training", "`grid_sample`", "splatting", "grid*train",
            (22.3, 66.1))
STEP = Race("a splatting step's grid, masked loss and backward pass", "torch and fused-ssim",
            "splatting", "step*", (8.39, 23.4))
SEEKING_VALUE = Race("mode-seeking loss, value", "`torch.compile`", "mode_seeking", "*, value")
SEEKING = Race("mode-seeking loss of 16×3×1024², training", "`torch.compile`", "mode_seeking",
               "16×3*train", (1.48, 1.7))

RESIZE = Race("antialiased resize of large batches, forward", "torch", "resize", "[!1]*, forward")
RESIZE_BACK = Race("the same, backward", "torch", "resize", "[!1]*, backward")
NEAREST = Race("`interpolate`, nearest modes", "torch", "interpolate", "*nearest*",
               has_memory=False)
INTERPOLATE = Race("`interpolate`, all other modes", "torch", "interpolate", "*, [!n]*",
                   has_memory=False)
PHOTOGRAPH = Race("a uint8 photograph of a new size to 224²", "torch, in float", "changing",
                  "a uint8 photograph*", (1.06, 1.25), False)
NEW_TARGET = Race("12×3×400² to a new size", "torch", "changing", "12×3*", (1.33, 1.93), False)
CROPS = Race("RandomResizedCrop of 256 photographs", "a torchvision loop", "crop_resize",
             "*256 photographs, uint8", (25.7, 28.6), False)
BILATERAL_VALUE = Race("joint bilateral filter of 256³, forward", "the original extension",
                       "bilateral", "256³*forward")
BILATERAL = Race("joint bilateral filter of 256³, training", "the original extension", "bilateral",
                 "256³*train")
UNFOLD = Race("bilateral filter of 3×1080×1920, training", "torch's `unfold`", "bilateral",
              "3×1080*train", (70.9, 86.8))

PROJECT = Race("cone-beam projection of 256³ and 512³", "ASTRA", "projection", "cone*, project",
               has_memory=False)
BACKPROJECT = Race("cone-beam backprojection of 256³ and 512³", "ASTRA's inexact one", "projection",
                   "cone*, backproject", has_memory=False)
GRAPH_P = Race("graph P, forward and adjoint", "`jax.jit`", "proximal", "graph P*", (2.45, 2.98),
               False)
GRAPH_T = Race("graph T, forward and adjoint", "`jax.jit`", "proximal", "graph T*", (2.24, 2.78),
               False)
CAMERA = Race("`linear_operator`: blur and halve 256×128²", "torch's `conv2d`", "proximal",
              "*linear_operator*", (1.33, 1.83))
TV = Race("TV denoising of 4096², 100 iterations", "a JAX loop", "iterations", "TV, 4096²",
          has_memory=False)
SMALL_TV = Race("TV denoising of 512², 100 iterations", "a JAX loop", "iterations", "TV, 512²",
                (1.77, 2.04), False)
VOLUME_TV = Race("TV denoising of 256³, 100 iterations", "a JAX loop", "iterations", "TV, 256³",
                 has_memory=False)
INPAINTING = Race("colour inpainting of 2048², 100 iterations", "a JAX loop", "iterations",
                  "colour*", has_memory=False)
TGV = Race("TGV denoising of 2048², 100 iterations", "a JAX loop", "iterations", "TGV*",
           has_memory=False)
DEBLURRING = Race("9×9 deblurring of 2048², 100 iterations", "a JAX loop", "iterations", "9×9*",
                  has_memory=False)
LAYER = Race("a TV solve of 16×256² and its gradient", "JAX's unrolled loop", "layer", "*",
             has_memory=False)
MLEM = Race("an MLEM iteration on 128×512², with 31³ taps", "a CuPy loop", "restoration", "*MLEM*",
            has_memory=False)
NLM = Race("non-local means of 1080×1920×3", "a CuPy loop", "restoration", "patch_NLM*")
# fmt: on


def _verdict(speed_up: Figure) -> str:
    loses = speed_up.values and max(speed_up.values) < 1
    return f"**{speed_up}: slower**" if loses else str(speed_up)


def _races(*races: Race) -> Table:
    rows: Table = [("job", "ms", "peer", "its ms", "speed-up", "memory: ours; its")]
    for race in races:
        cases = race.cases()
        memory = f"{cases.peak()}; {cases.peer_peak()}" if race.has_memory else ""
        times = str(cases.milliseconds()), race.peer, str(cases.peer_milliseconds())
        rows.append((race.job, *times, _verdict(race.speed_up()), memory))
    return rows


def _there_and_back(scan: str) -> Cases:
    return Cases("projection", f"{scan}, project", f"{scan}, backproject")


def _over_torch_radon(*scans: str) -> Figure:
    figures = [_there_and_back(scan).total_speed_up(TORCH_RADON[scan]) for scan in scans]
    return Figure([value for figure in figures for value in figure.values])


def summary() -> Table:
    races = SSIM, SMALL_SSIM, STEP, RESIZE, CROPS, BILATERAL, TV, LAYER, PROJECT, BACKPROJECT
    cones = _over_torch_radon("cone, 256³", "cone, 512³")
    return [
        ("job", "against", "speed-up"),
        *[(race.job, race.peer, _verdict(race.speed_up())) for race in races],
        ("the two together", "torch-radon, timed separately", _verdict(cones)),
        (SEEKING_VALUE.job, SEEKING_VALUE.peer, _verdict(SEEKING_VALUE.speed_up())),
    ]


def losses() -> Table:
    ssim = SSIM_VALUE, SSIM, SMALL_SSIM_VALUE, SMALL_SSIM, ONE_THREAD, JAX_SSIM, VOLUME, MS_SSIM
    return _races(*ssim, PSNR, LUMA, LOSS, GRID_VALUE, GRID, STEP, SEEKING_VALUE, SEEKING)


def filters() -> Table:
    resizes = RESIZE, RESIZE_BACK, NEAREST, INTERPOLATE, PHOTOGRAPH, NEW_TARGET, CROPS
    return _races(*resizes, BILATERAL_VALUE, BILATERAL, UNFOLD)


def projection() -> Table:
    rows: Table = [("scan", "project; backproject, ms", "peer", "its ms", "speed-up of the pair")]
    for scan, radon in TORCH_RADON.items():
        cases = _there_and_back(scan)
        ours = "; ".join(f"{ms:.3g}" for ms in cases.milliseconds().values)
        for peer, times in ("ASTRA", cases.peer_milliseconds().values), ("torch-radon", radon):
            if times:
                theirs = "; ".join(f"{ms:.3g}" for ms in times)
                rows.append((scan, ours, peer, theirs, _verdict(cases.total_speed_up(times))))
    return rows


def inverse_problems() -> Table:
    solves = TV, SMALL_TV, VOLUME_TV, INPAINTING, TGV, DEBLURRING
    return _races(GRAPH_P, GRAPH_T, CAMERA, *solves, LAYER, MLEM, NLM)


def host() -> Table:
    extremes = {
        "CuPy arrays": (21.4, 26.9),
        "torch, no_grad": (22.5, 29.8),
        "torch, recording": (31.7, 42.6),
        "torch.compile": (98.8, 166),
        "JAX, under jit": (64.6, 102),
        "JAX, outside jit": (93.8, 151),
    }
    rows: Table = [("SSIM of 16×16, called from", "a call takes")]
    for name, hosts in extremes.items():
        figure = Cases("adapters", f"16×16, {name}").microseconds()
        rows.append((name, str(figure.over_hosts(*hosts))))
    return rows


def awkward() -> Table:
    columns = {
        "SSIM": ("ssim", "l1_ssim_loss"),
        "bilateral filters": ("bilateral", "joint_bilateral"),
        "resize": ("resize",),
    }
    rows: Table = [("input", *columns)]
    for row in "odd width", "NHWC, C = 3", "planes of 16²", "planes of 8²", "float64", "window 63":
        figures = [cliff(row, *operators) for operators in columns.values()]
        rows.append((row, *[str(figure) if figure.values else "" for figure in figures]))
    return rows


def scripts() -> Table:
    rows: Table = [("command", "measures", "its output")]
    for name, (flags, subject) in SCRIPTS.items():
        link = f"[{name}.txt](speed/{name}.txt)" if (FOLDER / f"{name}.txt").exists() else ""
        rows.append((f"`python -m benchmarks.{name}{flags}`", subject, link))
    return rows


def _at_least(bound: float, what: str, figure: Figure) -> tuple[str, ...]:
    verdict = MISSED if any(value < bound for value in figure.values) else ""
    return what, f"at least {bound:g}{figure.unit}", f"{figure} {verdict}".strip()


def _at_most(bound: float, what: str, figure: Figure) -> tuple[str, ...]:
    verdict = MISSED if any(value > bound for value in figure.values) else ""
    return what, f"at most {bound:g}{figure.unit}", f"{figure} {verdict}".strip()


def _lead(bound: float, race: Race) -> tuple[str, ...]:
    return _at_least(bound, f"{race.job}: speed-up over {race.peer}", race.speed_up())


def _kept_by_losses() -> Table:
    def over_plain(suffix: str) -> Figure:
        return Cases("ssim", f"*{suffix}").over_plain(suffix)

    masked, seeking = Cases("splatting", "loss*"), SEEKING_VALUE.cases()
    wide, small = cliff("window 63", "ssim"), cliff("planes of 16²", "ssim")
    return [
        _lead(2.8, SSIM_VALUE),
        _lead(3, SSIM),
        _at_most(2.1, "the same: memory, in images", SSIM.cases().peak()),
        _lead(1.8, SMALL_SSIM_VALUE),
        _lead(1.4, SMALL_SSIM),
        _at_most(1.3, "SSIM, channels last: time over planar", over_plain(", channels last")),
        _at_most(1, "SSIM in float16: time over float32", over_plain(", float16")),
        _at_most(2.5, "SSIM training at window 63: time for each tap, over window 11", wide),
        _at_most(2, "SSIM training on planes of 16²: time for each pixel, over 1024²", small),
        _lead(4, JAX_SSIM),
        _lead(2, VOLUME),
        _lead(12, MS_SSIM),
        _lead(3, LOSS),
        _at_most(1.35, "the same with a zeroing mask and terms: time over none", masked.slowdown()),
        _at_most(1.25, "PSNR, value: time over the limit", PSNR.cases().of_limit()),
        _lead(8, GRID_VALUE),
        _lead(25, GRID),
        _at_most(1.2, "mode-seeking loss, value: time over the limit", seeking.of_limit()),
        _lead(1.5, SEEKING),
    ]


def _kept_by_filters() -> Table:
    def small_images(direction: str) -> Figure:
        speed_ups = Cases("resize", f"1×3×906*{direction}").speed_up().values
        return Figure([geometric_mean(speed_ups)] if speed_ups else [])

    def bilateral(bound: float, case: str) -> tuple[str, ...]:
        figure = Cases("bilateral", f"256³, {case}").speed_up()
        return _at_least(bound, f"joint bilateral, {case}: speed-up over the original", figure)

    planar, last = Cases("resize", "[!1]*ward").of_limit(), Cases("resize", "*last").of_limit()
    in_bytes = Cases("resize", "*uint8 NHWC").over_plain(", uint8 NHWC")
    small = "resize of small images in a CUDA graph, {}: geometric mean speed-up over torch"
    every_mode, training = Cases("interpolate", "*"), Cases("bilateral", "256³, σ = 1.1, train")
    return [
        _at_most(1.75, "resize of large batches: time over the limit", planar),
        _at_most(2.2, "the same, channels last", last),
        _at_most(1, "the same in uint8 NHWC: time over float32 NCHW", in_bytes),
        _at_least(3, small.format("forward"), small_images("forward")),
        _at_least(8, small.format("backward"), small_images("backward")),
        _at_least(0.95, "`interpolate`, every case: speed-up over torch", every_mode.speed_up()),
        _lead(0.7, PHOTOGRAPH),
        _lead(0.7, NEW_TARGET),
        _lead(20, CROPS),
        bilateral(20, "σ = 1.1, forward"),
        bilateral(15, "σ = 1.1, train"),
        _at_most(4.2, "the same: memory, in volumes", training.peak()),
        bilateral(18, "σ = 2, forward"),
        bilateral(9, "σ = 2, train"),
    ]


def _kept_by_the_host() -> Table:
    def call(bound: float, front_end: str) -> Table:
        """`bound` is for one launch, and SSIM's second may add 10 µs."""
        resize = Cases("resize", f"16×16*{front_end}").microseconds()
        bilateral = Cases("bilateral", f"16×16*{front_end}").microseconds()
        ssim = Cases("adapters", f"16×16*{front_end}").microseconds()
        one_launch = Figure(resize.values + bilateral.values, resize.unit)
        return [
            _at_most(bound, f"a call of one launch (resize, bilateral): {front_end}", one_launch),
            _at_most(bound + 10, f"a call of two launches (SSIM): {front_end}", ssim),
        ]

    new = Cases("changing", "*arrays, each size new", "L1*size new").slowdown().over_hosts(1, 2.47)
    in_torch = Cases("changing", "torch.vmap*").slowdown().over_hosts(1.01, 1.11)
    in_jax = Cases("changing", "jax.vmap*").slowdown()
    return [
        _at_most(2.5, "a small image of a new size: time over a size seen before", new),
        _at_most(1.5, "`torch.vmap`: time over a batch axis", in_torch),
        _at_most(1.2, "`jax.vmap`: time over a batch axis", in_jax),
        *call(25, "CuPy arrays"),
        *call(55, "torch, no_grad"),
        *call(80, "torch, recording"),
    ]


def _kept_by_scans() -> Table:
    def pair(bound: float, scan: str, peer: str) -> tuple[str, ...]:
        times = TORCH_RADON[scan] if peer == "torch-radon" else ()
        figure = _there_and_back(scan).total_speed_up(times)
        return _at_least(bound, f"CT there and back, {scan}: speed-up over {peer}", figure)

    image, volumes = Cases("mri", "*320×320"), Cases("mri", "*coils*×128", "*coils*×256")
    wavelets = Cases("mri", "*2 axes*").of_limit()
    return [
        pair(1.3, "cone, 256³", "ASTRA"),
        pair(1, "cone, 512³", "ASTRA"),
        pair(1.7, "parallel, 32×512²", "torch-radon"),
        pair(1.5, "fan, 32×512²", "torch-radon"),
        _at_most(2, "an iteration of 8-coil MRI at 320²: time over its two FFTs", image.slowdown()),
        _at_most(2.5, "the same at 128³ and 256³", volumes.slowdown()),
        _at_most(3, "three levels of db4 on 48×1024², each way: time over the limit", wavelets),
    ]


def _kept_by_solvers() -> Table:
    ours = printed("solvers", "| tv_denoising | * in # ms")
    peer = printed("solvers", "PyProximal on TV denoising* in # ms")
    chunks, whole = (printed("dask_solve", f"{job}: # ms") for job in ("Eight chunks", "Whole"))
    return [
        _lead(2, GRAPH_P),
        _lead(3, TV),
        _lead(1.5, SMALL_TV),
        _lead(2, VOLUME_TV),
        _lead(1.5, INPAINTING),
        _lead(1.5, TGV),
        _lead(1, DEBLURRING),
        _lead(3, LAYER),
        _lead(1.1, MLEM),
        _lead(30, NLM),
        _at_least(1, "TV of 512² to 1e-3: speed-up over PyProximal", quotient(peer, ours)),
        _at_most(2, "TV in eight chunks: time over the whole solve", quotient(chunks, whole)),
    ]


def _kept_by_solver_memory() -> Table:
    def memory(bound: float, what: str, phrase: str) -> tuple[str, ...]:
        return _at_most(bound, f"memory in arrays: {what}", printed("solver_costs", phrase))

    solve = printed("solver_costs", "iterations: a solve #")
    pullback = quotient(printed("solver_costs", "with pullback #"), solve)
    layer = quotient(printed("solver_costs", "a layer #"), solve)
    gibibytes = [4 * peak for peak in printed("solver_costs", "TV, 1024³: #").values]
    return [
        memory(15, "TV of 512³", "TV, 512³: #"),
        _at_most(79, "memory: TV of 1024³, which must fit an H100", Figure(gibibytes, " GiB")),
        memory(22, "deblurring of 128×512² with TV, `nonneg` and 31³ taps", "31³ taps: #"),
        memory(24, 'TV of 4096² by `"admm"`', "TV by ADMM, 4096²: #"),
        memory(40, "eight warped, blurred and halved frames of 2048²", "eight frames, 2048²: #"),
        memory(7, "8-coil MRI of 256³ with TV", "256³ by pc: #"),
        memory(7, 'the same with wavelets, by `"fista"`', "256³ by fista: #"),
        _at_most(2.5, "memory of TV of 1024² with `pullback`, over the solve's", pullback),
        _at_most(2.5, "the same as a layer in torch", layer),
    ]


def _kept_by_solver_times() -> Table:
    def planning(bound: float, what: str, phrase: str, *hosts: float) -> tuple[str, ...]:
        figure = printed("solver_costs", phrase, " ms").over_hosts(*hosts)
        return _at_most(bound, f"a new `Problem` near 512² and 100 iterations: {what}", figure)

    def iteration(bound: float, what: str) -> tuple[str, ...]:
        figure = printed("solver_costs", f"{what}, 512², an iteration: #", " ms")
        return _at_most(bound, f"an iteration at 512²: {what}", figure)

    first = printed("first_calls", "the first solve: #", " s")
    return [
        planning(50, "TV, a new size", "TV, 21 new sizes: median #", 5.3, 8.8),
        planning(50, "deblurring, a new size", "deblurring, 21 new sizes: median #", 9.3, 16),
        planning(15, "TV, a new weight", "TV, a new weight: #", 5.3, 8.9),
        planning(15, "deblurring, a new weight", "deblurring, a new weight: #", 9.1, 15.7),
        iteration(0.25, "9×9 deblurring by ADMM"),
        iteration(0.25, "the deblurring example by ADMM"),
        iteration(0.04, "super-resolution by 4"),
        _at_most(10, "a first solve, with its compilation", first),
    ]


def kept() -> Table:
    return [
        ("what", "keep it", "measured"),
        *_kept_by_losses(),
        *_kept_by_filters(),
        *_kept_by_the_host(),
        *_kept_by_scans(),
        *_kept_by_solvers(),
        *_kept_by_solver_memory(),
        *_kept_by_solver_times(),
    ]
