//! Tar, gzipped tar and zip.
#![no_main]

use std::ops::Range;

const CHECKSUM: Range<usize> = 148..156;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Any change to a tar header breaks its checksum, which would hide all that lies behind it.
    let mut bytes = bytes.to_vec();
    for header in
        bytes.as_chunks_mut::<512>().0.iter_mut().filter(|block| &block[257..262] == b"ustar")
    {
        header[CHECKSUM].fill(b' ');
        let sum: u32 = header.iter().map(|&byte| u32::from(byte)).sum();
        header[CHECKSUM].copy_from_slice(format!("{sum:07o}\0").as_bytes());
    }
    quantd::fuzz::archive(&bytes);
});
