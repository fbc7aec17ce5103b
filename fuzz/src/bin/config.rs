//! The `config.json` of any family.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    quantd_fuzz::plan_with(("config.json", bytes), quantd_fuzz::TOKENIZER);
});
