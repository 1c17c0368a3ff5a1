//! Faults that a test causes in the CNF's pod, by `kubectl exec ... /lab-pod fault WORD...`.

use std::{
    io::{self, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
};

use lab::cnf::{Cnf, Route};

const ADDRESS: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 9000);
const DONE: &str = "done";

/// Returns once the pod's kernel shows it.
pub fn cause(words: &[&str]) {
    let mut stream = TcpStream::connect(ADDRESS).unwrap();
    stream.write_all(words.join(" ").as_bytes()).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(io::read_to_string(stream).unwrap(), DONE);
}

pub fn serve(cnf: &Cnf) {
    for mut stream in TcpListener::bind(ADDRESS).unwrap().incoming().map(Result::unwrap) {
        let request = io::read_to_string(&stream).unwrap();
        match request.split(' ').collect::<Vec<_>>()[..] {
            ["hang", is_on] => cnf.hang(is_on.parse().unwrap()),
            ref words => cnf.between_writes(|router| match *words {
                ["flush"] => router.kernel.flush(..),
                ["lose-rule", address] => router.kernel.lose(address.parse().unwrap()),
                ["ignore-writes", is_on] => router.ignores_rules = is_on.parse().unwrap(),
                ["restart-mwan3"] => router.restart_mwan3(),
                ["down", device] => router.routes.take_down(device),
                ["up", device] => assert!(router.routes.down.remove(device)),
                ["empty-table", table] => router.routes.clear(table.parse().unwrap()),
                ["add-route", table, range] => {
                    router.routes.add(table.parse().unwrap(), Route::to(range.parse().unwrap(), "net1"))
                }
                // Someone else's request to the API.
                ["call", method, path, ref body @ ..] => {
                    assert!(router.call(method, path, &body.join(" ")).status < 300)
                }
                _ => panic!("no such fault: {request}"),
            }),
        }
        stream.write_all(DONE.as_bytes()).unwrap();
    }
}
