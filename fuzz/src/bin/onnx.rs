//! ONNX models, which are read, planned, written and read back.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    quantd::fuzz::graph(bytes);
});
