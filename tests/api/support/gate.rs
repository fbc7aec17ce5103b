//! A relay before a server, which holds back one kind of request.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, OnceLock};
use std::thread;

use super::process::eventually;

pub struct Gate {
    pub url: String,
    events: Arc<Events>,
}

#[derive(Default)]
struct Events {
    reached: OnceLock<()>,
    opened: OnceLock<()>,
}

impl Gate {
    /// Requests whose first line has the `marker` wait until the gate is opened.
    pub fn before(server_url: &str, marker: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let address = server_url.trim_start_matches("http://").to_owned();
        let gate = Self { url, events: Arc::default() };
        let events = gate.events.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (server, events) = (TcpStream::connect(&address).unwrap(), events.clone());
                thread::spawn(move || relay(&client, &server, marker, &events));
            }
        });
        gate
    }

    pub fn wait_for_request(&self) {
        eventually("a request at the gate", || self.events.reached.get().copied());
    }

    pub fn open(&self) {
        self.events.opened.set(()).unwrap();
    }
}

fn relay(mut client: &TcpStream, mut server: &TcpStream, marker: &str, events: &Events) {
    thread::scope(|scope| {
        let (mut answers, mut asker) = (server, client);
        scope.spawn(move || (io::copy(&mut answers, &mut asker), asker.shutdown(Shutdown::Both)));
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = client.read(&mut buffer) {
            // A client sends a request only after the last answer, so a read begins with its first line.
            if String::from_utf8_lossy(&buffer[..count.min(200)]).contains(marker) {
                _ = events.reached.set(());
                events.opened.wait();
            }
            if server.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        _ = server.shutdown(Shutdown::Both);
    });
}
