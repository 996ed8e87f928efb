"""Estimates every full-size job for an H100, with no GPU: `make estimate`."""

import jax

from benchmarks.gpu import cells, h100, models


def main() -> None:
    parser = cells.parser(__doc__, peer_sizes=1)  # the estimate knows no cache, so the largest size is the quickest
    parser.add_argument("--only", choices=["perex", "peers"], help="leave out the other contenders")
    parser.add_argument("--kernels", action="store_true", help="list the costliest kernels of each program")
    options = parser.parse_args()
    for program in cells.programs(options):
        if options.only and (program.contender == cells.PEREX) != (options.only == "perex"):
            continue
        problem = models.build(program.model, program.dtype, abstract=True)
        cost = h100.estimate(program.function(problem), *problem.args)
        figures = {"ms": round(cost.ms, 2), "gb": round(cost.gb, 2)}
        cells.show(program, figures)
        if options.kernels:
            print(cost)
        if options.record:
            cells.record(f"H100, estimated on JAX {jax.__version__}", program, figures)


if __name__ == "__main__":
    main()
