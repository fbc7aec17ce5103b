//! A mock of the Hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

/// Answers each request on a free loopback port, and keeps its head in lower case.
pub fn mock(
    answer: impl Fn(&str, &str) -> (String, Vec<u8>) + Send + 'static,
) -> (u16, Arc<Mutex<Vec<String>>>) {
    let (listener, heads) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<String>>>::default());
    let (port, seen) = (listener.local_addr().unwrap().port(), heads.clone());
    std::thread::spawn(move || {
        for mut connection in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&connection)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty());
            let head = lines.collect::<Vec<_>>().join("\n").to_lowercase();
            let (status, body) = answer(head.split(' ').nth(1).unwrap(), &head);
            seen.lock().unwrap().push(head);
            let head = format!(
                "HTTP/1.1 {status}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
                body.len()
            );
            let _ = connection.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    (port, heads)
}

pub fn ranged(head: &str, file: &[u8]) -> (String, Vec<u8>) {
    let (first, last) = head
        .split_once("range: bytes=")
        .unwrap()
        .1
        .lines()
        .next()
        .unwrap()
        .split_once('-')
        .unwrap();
    ("206 Partial Content".into(), file[first.parse().unwrap()..=last.parse().unwrap()].to_vec())
}
