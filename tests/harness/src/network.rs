//! A proxy in front of each node, which can hold up or slow down what one caller sends it.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

/// The caller of any connection that does not come from a node.
pub const CLIENT: u32 = 0;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Link {
    #[default]
    Open,
    /// Nothing passes, until the link is opened again.
    Held,
    RepliesHeld,
    /// For good, so the connections are of no use afterwards.
    RepliesLost,
    BytesPerSecond(u32),
    /// Each way.
    Delayed(Duration),
    /// A connection is closed as soon as it is used.
    Reset,
}

#[derive(Default)]
pub struct Network {
    links: Mutex<HashMap<(u32, u32), Link>>,
    listeners: Mutex<Vec<String>>,
    closed: AtomicBool,
}

impl Network {
    pub fn set(&self, from: u32, to: u32, link: Link) {
        self.links.lock().unwrap().insert((from, to), link);
    }

    pub fn heal(&self) {
        self.links.lock().unwrap().clear();
    }

    pub fn close(&self) {
        self.closed.store(true, SeqCst);
        self.heal();
        self.listeners.lock().unwrap().iter().for_each(|address| drop(TcpStream::connect(address)));
    }

    pub fn proxy(self: &Arc<Self>, node: u32, public: &str, private: String) {
        let (network, listener) = (self.clone(), TcpListener::bind(public).unwrap());
        self.listeners.lock().unwrap().push(public.into());
        std::thread::spawn(move || {
            for caller in listener.incoming().flatten().take_while(|_| !network.closed.load(SeqCst)) {
                let (Ok(callee), Ok(IpAddr::V4(source))) =
                    (TcpStream::connect(&private), caller.peer_addr().map(|a| a.ip()))
                else {
                    continue;
                };
                let from = if source.octets()[1] == 0 { CLIENT } else { source.octets()[3].into() };
                for (source, sink, is_reply) in [(&caller, &callee, false), (&callee, &caller, true)] {
                    let (network, source, sink) =
                        (network.clone(), source.try_clone().unwrap(), sink.try_clone().unwrap());
                    std::thread::spawn(move || network.pump((from, node), source, sink, is_reply));
                }
            }
        });
    }

    fn pump(&self, pair: (u32, u32), mut source: TcpStream, mut sink: TcpStream, is_reply: bool) {
        let link = || self.links.lock().unwrap().get(&pair).copied().unwrap_or_default();
        let mut buffer = vec![0; 16 << 10];
        let (mut delayed, _) = (None, sink.set_nodelay(true));
        while let Ok(length @ 1..) = source.read(&mut buffer) {
            while link() == Link::Held || (is_reply && link() == Link::RepliesHeld) {
                std::thread::sleep(Duration::from_millis(10));
            }
            if let Link::BytesPerSecond(rate) = link() {
                std::thread::sleep(Duration::from_secs_f64(length as f64 / f64::from(rate)));
            }
            if is_reply && link() == Link::RepliesLost {
                continue;
            }
            let (link, bytes) = (link(), &buffer[..length]);
            let delay = if let Link::Delayed(delay) = link { delay } else { Duration::ZERO };
            let has_passed = match link {
                Link::Reset => false,
                _ if delay.is_zero() && delayed.is_none() => sink.write_all(bytes).is_ok(),
                _ => {
                    let line = delayed.get_or_insert_with(|| delay_line(sink.try_clone().unwrap()));
                    line.send((Instant::now() + delay, bytes.to_vec())).is_ok()
                }
            };
            if !has_passed {
                break;
            }
        }
        let _ = sink.shutdown(Shutdown::Both);
    }
}

/// Writes each piece at its time, so that delays do not add up.
fn delay_line(mut sink: TcpStream) -> mpsc::Sender<(Instant, Vec<u8>)> {
    let (line, pieces) = mpsc::channel::<(Instant, Vec<u8>)>();
    std::thread::spawn(move || {
        pieces.into_iter().try_for_each(|(due, bytes)| {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            sink.write_all(&bytes)
        })
    });
    line
}
