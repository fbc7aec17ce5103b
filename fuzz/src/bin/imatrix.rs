//! Importance matrices, in GGUF and in the older form.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    quantd::fuzz::imatrix(bytes);
});
