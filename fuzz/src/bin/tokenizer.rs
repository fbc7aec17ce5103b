//! A `tokenizer.json`, as it is checked and converted for GGUF.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    quantd_fuzz::plan_with(quantd_fuzz::CONFIG, ("tokenizer.json", bytes));
});
