//! Kvrocks, and a client that pipelines one SET or GET for each key.

use std::path::Path;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::process::{Process, free_port};
use crate::rows::{Rows, key};
use crate::support::{tool, wait_until};

/// Its log is not synced, by default. The cache and the memtables get what tabletd's do together.
pub fn start(home: &Path, cache_mebibytes: usize) -> (Process, String) {
    let port = free_port();
    let settings = [
        ("bind", "127.0.0.1".into()),
        ("port", port.to_string()),
        ("dir", home.display().to_string()),
        ("workers", crate::cores().to_string()),
        ("rocksdb.block_cache_type", "hcc".into()),
        ("rocksdb.block_cache_size", (cache_mebibytes - 128).to_string()),
        ("rocksdb.write_buffer_size", "64".into()),
        ("rocksdb.block_size", "4096".into()),
    ];
    let mut command = tool("kvrocks");
    command.args(settings.into_iter().flat_map(|(key, value)| [format!("--{key}"), value]));
    let (process, address) = (Process::spawn(command, home), format!("127.0.0.1:{port}"));
    wait_until("Kvrocks to listen", || std::net::TcpStream::connect(&address).is_ok());
    (process, address)
}

pub struct Session {
    stream: TcpStream,
    buffer: Vec<u8>,
}

impl Session {
    pub async fn open(address: &str) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self { stream, buffer: Vec::new() }
    }

    /// Sends the buffer, and reads replies that must each begin so and have `rest` more bytes.
    async fn exchange(&mut self, count: usize, head: &[u8], rest: usize) -> impl Iterator<Item = &[u8]> + use<'_> {
        self.stream.write_all(&self.buffer).await.unwrap();
        self.buffer.resize(count * (head.len() + rest), 0);
        let (mut filled, size) = (0, head.len() + rest);
        while filled < self.buffer.len() {
            let (checked, read) = (filled / size * size, self.stream.read(&mut self.buffer[filled..]).await.unwrap());
            filled += read;
            let is_right = |reply: &[u8]| reply.iter().zip(head).all(|(a, b)| a == b);
            assert!(read > 0 && self.buffer[checked..filled].chunks(size).all(is_right), "Kvrocks has refused");
        }
        self.buffer.chunks(size).map(move |reply| &reply[size - rest..])
    }

    pub async fn put(&mut self, rows: &Rows, ids: &[u32], stamp: u32) {
        let length = format!("\r\n${}\r\n", rows.row_bytes);
        self.buffer.clear();
        for id in ids {
            self.buffer.extend(b"*3\r\n$3\r\nSET\r\n$16\r\n");
            self.buffer.extend(key(*id));
            self.buffer.extend(length.as_bytes());
            rows.write(*id, stamp, &mut self.buffer);
            self.buffer.extend(b"\r\n");
        }
        let _ = self.exchange(ids.len(), b"+OK\r\n", 0).await;
    }

    pub async fn get(&mut self, rows: &Rows, ids: &[u32], mut each: impl FnMut(u32, &[u8])) {
        self.buffer.clear();
        for id in ids {
            self.buffer.extend(b"*2\r\n$3\r\nGET\r\n$16\r\n");
            self.buffer.extend(key(*id));
            self.buffer.extend(b"\r\n");
        }
        let found = self.exchange(ids.len(), format!("${}\r\n", rows.row_bytes).as_bytes(), rows.row_bytes + 2).await;
        ids.iter().zip(found).for_each(|(id, row)| each(*id, &row[..rows.row_bytes]));
    }
}
