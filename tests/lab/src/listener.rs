//! What the lab's small web servers share: a thread for each connection, and the reading of a request.

use std::{
    collections::HashMap,
    io::{self, BufRead, Read},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;

/// The open connections. With none, the listener has stopped.
type Connections = Arc<Mutex<Option<HashMap<usize, TcpStream>>>>;

/// Dropping it cuts the open connections.
pub struct Listener {
    address: SocketAddr,
    connections: Connections,
    acceptor: Option<JoinHandle<()>>,
}

impl Listener {
    pub fn start(address: SocketAddr, serve: impl Fn(&TcpStream) -> io::Result<()> + Clone + Send + 'static) -> Self {
        // A process that is being spawned holds a copy of the last listener for a moment.
        let listener = crate::until_it("the port is free", || TcpListener::bind(address), Result::is_ok).unwrap();
        let connections: Connections = Arc::new(Mutex::new(Some(HashMap::new())));
        let open = connections.clone();
        let accept = move || {
            for (id, socket) in listener.incoming().flatten().enumerate() {
                let Some(_) = open.lock().as_mut().map(|open| open.insert(id, socket.try_clone().unwrap())) else {
                    return;
                };
                let (serve, open) = (serve.clone(), open.clone());
                thread::spawn(move || {
                    let _ = serve(&socket);
                    open.lock().as_mut().map(|open| open.remove(&id));
                });
            }
        };
        Self { address, connections, acceptor: Some(thread::spawn(accept)) }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let open = self.connections.lock().take();
        open.into_iter().flatten().for_each(|(_, socket)| drop(socket.shutdown(Shutdown::Both)));
        let _wake_the_acceptor = TcpStream::connect(self.address);
        self.acceptor.take().map(JoinHandle::join);
    }
}

pub struct HttpRequest {
    pub method: String,
    pub path: String,
    pub cookie: String,
    pub body: String,
}

pub fn read_request(stream: &mut impl BufRead) -> io::Result<HttpRequest> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if stream.read_until(b'\n', &mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(&head).map_err(io::Error::other)?;
    let header = |name: &str| {
        let header = parsed.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
        header.map_or(String::new(), |header| String::from_utf8_lossy(header.value).into())
    };
    let mut body = String::new();
    stream.take(header("Content-Length").parse().unwrap_or(0)).read_to_string(&mut body)?;
    let (method, path) = (parsed.method.unwrap().into(), parsed.path.unwrap().into());
    Ok(HttpRequest { method, path, cookie: header("Cookie"), body })
}
