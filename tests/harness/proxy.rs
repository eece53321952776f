//! A TCP proxy on loopback, which stands for a network that fails between a server and a service.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use parking_lot::Mutex;

/// Says of each piece that a client sends whether the reply to it is lost.
type Rule = Box<dyn FnMut(&str) -> bool + Send>;

pub struct Proxy {
    address: SocketAddr,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    is_cut: AtomicBool,
    is_dropped: AtomicBool,
    rule: Mutex<Option<Rule>>,
}

impl Proxy {
    /// `url` is `SCHEME://HOST:PORT`.
    pub fn to(url: &str) -> Self {
        let target = url.split_once("://").unwrap().1.to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = proxy.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !state.is_dropped.load(SeqCst)) {
                if let Ok(service) = TcpStream::connect(&target) {
                    relay(client, service, state.clone());
                }
            }
        });
        proxy
    }

    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}", self.address)
    }

    /// While it is cut, a connection ends at the first thing that its client sends.
    pub fn cut(&self, is_cut: bool) {
        self.state.is_cut.store(is_cut, SeqCst);
    }

    /// The service gets and answers the requests that `rule` picks. The client gets noise, which tells it as
    /// little as a timeout does, but sooner.
    pub fn lose_replies(&self, rule: impl FnMut(&str) -> bool + Send + 'static) {
        *self.state.rule.lock() = Some(Box::new(rule));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.is_dropped.store(true, SeqCst);
        // Wakes the listener.
        TcpStream::connect(self.address).ok();
    }
}

fn relay(client: TcpStream, service: TcpStream, state: Arc<State>) {
    let is_doomed = Arc::new(AtomicBool::new(false));
    let doom = is_doomed.clone();
    pump(client.try_clone().unwrap(), service.try_clone().unwrap(), move |piece, service| {
        if state.rule.lock().as_mut().is_some_and(|rule| rule(&String::from_utf8_lossy(piece))) {
            doom.store(true, SeqCst);
        }
        !state.is_cut.load(SeqCst) && service.write_all(piece).is_ok()
    });
    pump(service, client, move |piece, client| {
        let is_lost = is_doomed.load(SeqCst);
        client.write_all(if is_lost { b"noise\r\n\r\n" } else { piece }).is_ok() && !is_lost
    });
}

/// Hands what comes `from` one side to `pass`, until either ends.
fn pump(
    mut from: TcpStream,
    mut to: TcpStream,
    mut pass: impl FnMut(&[u8], &mut TcpStream) -> bool + Send + 'static,
) {
    thread::spawn(move || {
        to.set_nodelay(true).ok();
        let mut piece = vec![0; 1 << 16];
        while from.read(&mut piece).is_ok_and(|length| length > 0 && pass(&piece[..length], &mut to)) {}
        for side in [from, to] {
            side.shutdown(Shutdown::Both).ok();
        }
    });
}
