//! A SOCKS5 proxy that leads to one server.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

pub struct Socks {
    pub address: SocketAddr,
    accounts: Arc<Mutex<Vec<String>>>,
}

impl Socks {
    pub fn to(server: SocketAddr) -> Self {
        let (listener, accounts) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let proxy = Self { address: listener.local_addr().unwrap(), accounts: accounts.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let accounts = accounts.clone();
                thread::spawn(move || relay(client, server, &accounts));
            }
        });
        proxy
    }

    /// The `user:password` of the last connection since the last call; empty if it gave none.
    pub fn last_account(&self) -> Option<String> {
        std::mem::take(&mut *self.accounts.lock().unwrap()).pop()
    }
}

fn take(client: &mut TcpStream, count: u8) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; count.into()];
    client.read_exact(&mut bytes).map(|()| bytes)
}

fn take_counted(client: &mut TcpStream) -> io::Result<Vec<u8>> {
    let count = take(client, 1)?[0];
    take(client, count)
}

fn relay(mut client: TcpStream, server: SocketAddr, accounts: &Mutex<Vec<String>>) -> io::Result<()> {
    const PASSWORD: u8 = 2;
    take(&mut client, 1)?;
    let mut account = Vec::new();
    if take_counted(&mut client)?.contains(&PASSWORD) {
        client.write_all(&[5, PASSWORD])?;
        take(&mut client, 1)?;
        account = [take_counted(&mut client)?, take_counted(&mut client)?].join(&b':');
        client.write_all(&[1, 0])?;
    } else {
        client.write_all(&[5, 0])?;
    }
    accounts.lock().unwrap().push(String::from_utf8(account).unwrap());
    // The request's head, then an IPv4 address and a port.
    take(&mut client, 10)?;
    let mut server = TcpStream::connect(server)?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    let (mut from, mut to) = (server.try_clone()?, client.try_clone()?);
    thread::spawn(move || io::copy(&mut from, &mut to));
    io::copy(&mut client, &mut server)?;
    server.shutdown(Shutdown::Both)
}
