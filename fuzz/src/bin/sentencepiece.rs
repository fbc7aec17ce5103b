//! A `tokenizer.model`, as it is converted for GGUF.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    quantd_fuzz::plan_with(quantd_fuzz::CONFIG, ("tokenizer.model", bytes));
});
