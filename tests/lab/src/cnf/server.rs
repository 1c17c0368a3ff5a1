//! The simulator's web server. It is written on bare sockets, to misbehave as uhttpd does and as a broken CNF would.

use std::{
    collections::{HashMap, HashSet},
    io::{self, BufReader, Read, Write},
    net::TcpStream,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Options, Reply, Router, Step};
use crate::listener::{HttpRequest, read_request};

const BASE: &str = "/cgi-bin/luci/";
const PRIVATE_CALLER: &str = "<h1>Forbidden</h1>Rejected request from RFC1918 IP to public server address";
/// What storing one field takes, where records can be torn.
const FIELD_TIME: Duration = Duration::from_micros(300);
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Debug)]
pub struct Request {
    pub at: Instant,
    pub method: String,
    /// Below `/cgi-bin/luci/`, so a login's is empty.
    pub path: String,
    pub body: String,
    /// The port that it came from, which tells connections apart.
    pub client_port: u16,
    cookie: String,
}

impl Request {
    pub fn is_write(&self) -> bool {
        self.method != "GET" && !self.path.is_empty()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Nonsense {
    Html,
    Truncated,
    Endless,
    WrongJson,
    Redirect,
    NotFound,
}

impl Nonsense {
    pub const ALL: [Self; 6] =
        [Self::Html, Self::Truncated, Self::Endless, Self::WrongJson, Self::Redirect, Self::NotFound];
}

#[derive(Default)]
pub struct State {
    pub router: Router,
    pub options: Options,
    pub hung: bool,
    pub nonsense: Option<Nonsense>,
    pub requires_login: bool,
    pub sessions: HashSet<String>,
    pub requests: Vec<Request>,
    pub writing: u32,
    pub overlaps: u32,
}

impl State {
    pub fn new(options: Options) -> Self {
        Self { router: Router::new(options.generation, options.floor), options, ..Self::default() }
    }
}

pub fn serve(socket: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    Connection { socket, state }.serve()
}

struct Connection<'a> {
    socket: &'a TcpStream,
    state: &'a Mutex<State>,
}

impl Connection<'_> {
    fn serve(&self) -> io::Result<()> {
        let Options { certificate, costs, .. } = self.state.lock().options.clone();
        self.socket.set_read_timeout(Some(IDLE_TIMEOUT))?;
        // With Nagle's algorithm on, the stall comes from the real TCP stack, as it does on the CNF.
        self.socket.set_nodelay(!costs.as_measured)?;
        let Some(certificate) = certificate else { return self.converse(self.socket, "") };
        let tls = rustls::ServerConnection::new(certificate.server_config()).unwrap();
        self.converse(rustls::StreamOwned::new(tls, self.socket), "; secure")
    }

    fn converse(&self, stream: impl Read + Write, cookie_flags: &str) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let HttpRequest { method, path, cookie, body } = read_request(&mut stream)?;
            let (path, client_port) = (path.trim_start_matches(BASE).into(), self.socket.peer_addr()?.port());
            let request = Request { at: Instant::now(), method, path, body, client_port, cookie };
            while self.state.lock().hung {
                self.spend(Duration::from_millis(5))?;
            }
            let mut state = self.state.lock();
            state.requests.push(request.clone());
            let has_session = state.sessions.iter().any(|session| request.cookie.contains(session));
            let (nonsense, is_admitted) = (state.nonsense, has_session || !state.requires_login);
            let refuses_caller = state.options.refuses_private_callers;
            drop(state);
            let (reply, headers) = match nonsense {
                _ if refuses_caller => (Reply { body: PRIVATE_CALLER.into(), ..Reply::html(403) }, String::new()),
                _ if request.path.is_empty() => self.log_in(&request, cookie_flags),
                Some(nonsense) => return talk(stream.get_mut(), nonsense),
                None if is_admitted => (self.perform(&request)?, String::new()),
                None => refusal(),
            };
            send(stream.get_mut(), &reply, &headers)?;
        }
    }

    fn log_in(&self, request: &Request, cookie_flags: &str) -> (Reply, String) {
        let form: HashMap<_, _> = form_urlencoded::parse(request.body.as_bytes()).collect();
        let mut state = self.state.lock();
        let is = |field, value: &str| form.get(field).is_some_and(|given| given == value);
        if !is("luci_username", "root") || !is("luci_password", &state.options.password) {
            return refusal();
        }
        let token = format!("{:032x}", fastrand::u128(..));
        let cookie = format!("sysauth={token}; path={BASE}; SameSite=Strict; HttpOnly{cookie_flags}");
        state.sessions.insert(token);
        (Reply::empty(302), format!("Location: {BASE}\r\nSet-Cookie: {cookie}\r\n"))
    }

    fn perform(&self, request: &Request) -> io::Result<Reply> {
        let (writes, mut state) = (u32::from(request.is_write()), self.state.lock());
        state.overlaps += writes * state.writing;
        state.writing += writes;
        let (costs, records) = (state.options.costs, state.router.record_count());
        let delay = if request.is_write() { Duration::ZERO } else { state.options.read_delay };
        let tears_records = state.router.tears_records.is_some();
        drop(state);
        let outcome = self.spend(costs.of_request(records) + delay).and_then(|()| {
            let (steps, reply) = self.state.lock().router.handle(&request.method, &request.path, &request.body);
            for step in steps {
                if !matches!(step, Step::Store(_)) {
                    self.spend(costs.rule)?;
                } else if tears_records {
                    self.spend(FIELD_TIME)?;
                }
                self.state.lock().router.perform(step);
            }
            Ok(reply)
        });
        self.state.lock().writing -= writes;
        outcome
    }

    /// As on the CNF, the handler dies when its caller has hung up.
    fn spend(&self, time: Duration) -> io::Result<()> {
        thread::sleep(time);
        self.socket.set_nonblocking(true)?;
        // A caller sends nothing more before its reply, unless it is closing.
        let is_waiting = self.socket.peek(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        self.socket.set_nonblocking(false)?;
        if is_waiting { Ok(()) } else { Err(io::ErrorKind::ConnectionAborted.into()) }
    }
}

fn refusal() -> (Reply, String) {
    (Reply::html(403), "X-LuCI-Login-Required: yes\r\n".into())
}

fn send(stream: &mut impl Write, reply: &Reply, headers: &str) -> io::Result<()> {
    let content_type = reply.content_type.map_or(String::new(), |kind| format!("Content-Type: {kind}\r\n"));
    let chunk =
        if reply.body.is_empty() { String::new() } else { format!("{:x}\r\n{}\r\n", reply.body.len(), reply.body) };
    // In two writes, which is what sets off the stall.
    for part in [
        format!("HTTP/1.1 {} \r\n", reply.status),
        format!("{headers}{content_type}Transfer-Encoding: chunked\r\n\r\n{chunk}0\r\n\r\n"),
    ] {
        stream.write_all(part.as_bytes())?;
        stream.flush()?;
    }
    Ok(())
}

fn talk(stream: &mut impl Write, nonsense: Nonsense) -> io::Result<()> {
    const CLOSE: &str = "Connection: close\r\n";
    match nonsense {
        Nonsense::Html => send(stream, &Reply::html(200), CLOSE),
        Nonsense::NotFound => send(stream, &Reply::html(404), CLOSE),
        Nonsense::WrongJson => send(stream, &Reply::text(200, r#"[{"applications": 7}]"#), CLOSE),
        Nonsense::Redirect => send(stream, &Reply::empty(307), &format!("{CLOSE}Location: /redirected\r\n")),
        Nonsense::Truncated => stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 900\r\n\r\n{\"applications\": ["),
        Nonsense::Endless => {
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            loop {
                stream.write_all(&[b' '; 16384])?;
            }
        }
    }
}
