"""SUT base against the dense UT of equal parameters, with no token halted."""

from typing import Any

from benchmarks.halting import WHOLE_BATCH
from benchmarks.timing import Timer
from benchmarks.workloads import WMT_BATCH, Options, Workload


def run(options: Options, timer: Timer) -> dict[str, Any]:
    sut, ut = (Workload.of(name, WMT_BATCH, options) for name in ("wmt14-base", "wmt14-ut-base"))
    encoder, trainer = (ut.fastest(p, timer) for p in (Workload.encode, Workload.train_encoder))
    timer.compare({"encode_sut": sut.encode(), "encode_ut": encoder.encode()}, 25)
    timer.compare({"train_sut": sut.train_encoder(), "train_ut": trainer.train_encoder()}, 35)

    ids = sut.ids if options.tokens else sut.ids[: WHOLE_BATCH[0]]
    whole = {"whole_model_train_sut": sut, "whole_model_train_ut": trainer}
    timer.compare({name: w._replace(ids=ids).train_whole() for name, w in whole.items()}, 20)
    all_steps = {"encoder": sut.ids * 0 + sut.model.config.steps}
    return {
        "ratios": {
            **{
                f"{name}_speedup_over_ut": timer.ratio(f"{name}_ut", f"{name}_sut")
                for name in ("encode", "train", "whole_model_train")
            },
            "encoder_macs_of_ut_over_sut": ut.macs(all_steps) / sut.macs(all_steps),
        },
        "shapes": {
            "sut": sut.describe(),
            "ut_encode": encoder.describe(),
            "ut_train": trainer.describe(),
            "whole_model_rows": len(ids),
        },
    }
