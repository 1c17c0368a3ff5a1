//! A validating webhook that allows every write, but late, as a busy policy engine does.

use std::{
    io::{self, BufReader, Write},
    net::{SocketAddr, TcpStream},
    sync::Arc,
    time::{Duration, Instant},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    Site,
    cluster::LAB_USER,
    listener::{Listener, read_request},
    pki::Certificate,
    until,
};

const PORT: u16 = 18444;
const PROBE_LABEL: &str = "lab.invalid/webhook-probe";

#[derive(Default)]
struct State {
    delay: Duration,
    is_called: bool,
    delayed: usize,
}

/// Once it is dropped, writes pass at once.
pub struct SlowWebhook {
    state: Arc<Mutex<State>>,
    _listener: Listener,
}

impl SlowWebhook {
    /// Longer than the API server waits, which is 30 s. It then lets the write pass.
    pub const HANG: Duration = Duration::from_secs(3600);

    /// It also holds for the writes that are waiting.
    pub fn set_delay(&self, delay: Duration) {
        self.state.lock().delay = delay;
    }

    /// How many writes it has held up, or is holding up.
    pub fn delayed(&self) -> usize {
        self.state.lock().delayed
    }
}

impl Site {
    /// Delays writes to `resources`, such as `leases` or `sdewanapplications/status`, in `namespaces`.
    /// The writes of the lab's own methods are spared; kubectl's and the product's are not.
    pub fn slow_webhook(&self, resources: &[&str], namespaces: &[&str], delay: Duration) -> SlowWebhook {
        let address = SocketAddr::from((crate::own_address(PORT), PORT));
        let (certificate, name) = (Certificate::issue(&address.ip().to_string()), format!("slow-{}", address.ip()));
        let state = Arc::new(Mutex::new(State { delay, ..State::default() }));
        let (tls, shared) = (certificate.server_config(), state.clone());
        let listener = Listener::start(address, move |socket| serve(socket, tls.clone(), &shared));
        let webhook = |name: &str, resources: &[&str], selector: &str, requirement: Value| {
            json!({
                "name": format!("{name}.lab.invalid"),
                "clientConfig": {"url": format!("https://{address}/"), "caBundle": BASE64_STANDARD.encode(&certificate.ca)},
                "rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": resources, "scope": "Namespaced"}],
                selector: {"matchExpressions": [requirement]},
                "admissionReviewVersions": ["v1"], "sideEffects": "None", "failurePolicy": "Ignore", "timeoutSeconds": 30,
            })
        };
        let chosen = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": namespaces});
        let webhooks = [
            webhook("slow", resources, "namespaceSelector", chosen),
            webhook("probe", &["configmaps"], "objectSelector", json!({"key": PROBE_LABEL, "operator": "Exists"})),
        ];
        let configuration = json!({"metadata": {"name": name}, "webhooks": webhooks});
        self.post("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", configuration);
        until("the API server calls the webhook", || {
            let probe = json!({"metadata": {"name": "probe", "labels": {PROBE_LABEL: ""}}});
            self.post("/api/v1/namespaces/default/configmaps?dryRun=All", probe);
            state.lock().is_called
        });
        SlowWebhook { state, _listener: listener }
    }
}

fn serve(socket: &TcpStream, tls: Arc<rustls::ServerConfig>, state: &Mutex<State>) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut stream = BufReader::new(rustls::StreamOwned::new(rustls::ServerConnection::new(tls).unwrap(), socket));
    loop {
        let mut review: Value = serde_json::from_str(&read_request(&mut stream)?.body)?;
        let (request, start) = (review["request"].take(), Instant::now());
        state.lock().is_called = true;
        if request["userInfo"]["username"] != LAB_USER && !state.lock().delay.is_zero() {
            state.lock().delayed += 1;
            while start.elapsed() < state.lock().delay.min(Duration::from_secs(31)) {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        review["response"] = json!({"uid": request["uid"], "allowed": true});
        let body = review.to_string();
        let head =
            format!("HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n", body.len());
        stream.get_mut().write_all((head + &body).as_bytes())?;
        stream.get_mut().flush()?;
    }
}
