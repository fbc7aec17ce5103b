//! What follows a GGUF file's magic.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    quantd::fuzz::weight_file(&[b"GGUF", bytes].concat());
});
