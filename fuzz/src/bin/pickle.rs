//! PyTorch files. In the old format nothing records a pickle's length, so it can change freely.
#![no_main]

const LEGACY_START: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.starts_with(b"PK") || bytes.starts_with(b"\x80") {
        quantd::fuzz::weight_file(bytes);
    } else {
        quantd::fuzz::weight_file(&[LEGACY_START, b"N.N.", bytes].concat());
    }
});
