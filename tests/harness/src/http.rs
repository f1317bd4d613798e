//! An HTTP server whose answers a test decides, to stand in for a service or to misbehave in front of one.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

pub struct HttpRequest {
    /// As in `PUT /bucket/file HTTP/1.1`.
    pub line: String,
    headers: String,
    body: Vec<u8>,
}

impl HttpRequest {
    fn read(stream: &TcpStream) -> io::Result<Self> {
        let mut reader = BufReader::new(stream);
        let mut line = String::new();
        reader.read_line(&mut line)?;
        let mut headers = String::new();
        while reader.read_line(&mut headers)? > "\r\n".len() {}
        let length = headers.lines().find_map(|header| header.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        reader.read_exact(&mut body)?;
        Ok(Self { line, headers, body })
    }

    pub fn is(&self, method: &str, part_of_url: &str) -> bool {
        self.line.starts_with(method) && self.line.contains(part_of_url)
    }

    /// The reply of the server at `address`. It is empty if that has stopped.
    pub fn forward(&self, address: &str) -> Vec<u8> {
        let exchange = || {
            let mut stream = TcpStream::connect(address)?;
            write!(stream, "{}connection: close\r\n{}", self.line, self.headers)?;
            stream.write_all(&self.body)?;
            let mut reply = Vec::new();
            stream.read_to_end(&mut reply)?;
            io::Result::Ok(reply)
        };
        exchange().unwrap_or_default()
    }
}

pub fn http_reply(status: u16, body: &str) -> Vec<u8> {
    format!("HTTP/1.1 {status} Staged\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into()
}

type Rule = Arc<dyn Fn(&HttpRequest) -> Vec<u8> + Send + Sync>;

struct Shared {
    rule: Mutex<Rule>,
    lines: Mutex<Vec<String>>,
    stopped: AtomicBool,
}

pub struct HttpStage {
    pub address: String,
    shared: Arc<Shared>,
}

impl HttpStage {
    /// Answers 503 until it is given a rule.
    pub fn start(address: String) -> Self {
        let listener = TcpListener::bind(&address).unwrap();
        let rule: Rule = Arc::new(|_| http_reply(503, ""));
        let shared = Arc::new(Shared { rule: Mutex::new(rule), lines: Mutex::default(), stopped: false.into() });
        let served = shared.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten().take_while(|_| !served.stopped.load(SeqCst)) {
                let served = served.clone();
                std::thread::spawn(move || {
                    let request = HttpRequest::read(&stream)?;
                    let rule = served.rule.lock().clone();
                    served.lines.lock().push(request.line.clone());
                    stream.write_all(&rule(&request))
                });
            }
        });
        Self { address, shared }
    }

    pub fn answer(&self, rule: impl Fn(&HttpRequest) -> Vec<u8> + Send + Sync + 'static) {
        *self.shared.rule.lock() = Arc::new(rule);
    }

    /// How many such requests have arrived.
    pub fn count(&self, method: &str, part_of_url: &str) -> usize {
        self.shared.lines.lock().iter().filter(|line| line.starts_with(method) && line.contains(part_of_url)).count()
    }
}

impl Drop for HttpStage {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        // Wakes the thread that accepts.
        drop(TcpStream::connect(&self.address));
    }
}
