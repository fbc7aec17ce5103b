//! A relay before a server, which holds back one kind of request.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, OnceLock};
use std::thread;

pub struct Gate {
    pub url: String,
    opened: Arc<OnceLock<()>>,
}

impl Gate {
    /// Requests whose first line has the `marker` wait until the gate is opened.
    pub fn before(server_url: &str, marker: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let address = server_url.trim_start_matches("http://").to_owned();
        let gate = Self { url, opened: Arc::default() };
        let opened = gate.opened.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (server, opened) = (TcpStream::connect(&address).unwrap(), opened.clone());
                thread::spawn(move || relay(&client, &server, marker, &opened));
            }
        });
        gate
    }

    pub fn open(&self) {
        self.opened.set(()).unwrap();
    }
}

fn relay(mut client: &TcpStream, mut server: &TcpStream, marker: &str, opened: &OnceLock<()>) {
    thread::scope(|scope| {
        let (mut answers, mut asker) = (server, client);
        scope.spawn(move || (io::copy(&mut answers, &mut asker), asker.shutdown(Shutdown::Both)));
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = client.read(&mut buffer) {
            // A client sends a request only after the last answer, so a read begins with its first line.
            if String::from_utf8_lossy(&buffer[..count.min(200)]).contains(marker) {
                opened.wait();
            }
            if server.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        _ = server.shutdown(Shutdown::Both);
    });
}
