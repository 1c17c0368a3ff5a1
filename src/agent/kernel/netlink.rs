//! Netlink sockets. Each belongs for good to the network namespace in which it was opened.

use std::{io, os::fd::OwnedFd};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable,
};
use rustix::{
    io::Errno,
    net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, netlink::SocketAddrNetlink},
};
use tracing::debug;

/// The kernel sends no larger datagram.
const LARGEST_REPLY: usize = 32 * 1024;
/// A request up to this size fits the send buffer that a socket starts with.
const SMALL_REQUEST: usize = 64 * 1024;

/// A socket of the routing family if `protocol` is `None`. It is told of changes in the multicast `groups`, a bit each.
pub fn open(protocol: Option<Protocol>, groups: u32) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
    net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
    Ok(socket)
}

/// Sends the messages, each with its flags, as one datagram, and returns the replies or the first error.
///
/// The kernel works on a request while it is sent, and on the next part of a dump while the last is received. So once
/// there is nothing to receive, all has been said, and no acknowledgement is needed.
pub fn exchange<M>(socket: &OwnedFd, messages: impl IntoIterator<Item = (M, u16)>) -> io::Result<Vec<M>>
where
    M: NetlinkSerializable + NetlinkDeserializable,
{
    let mut request = Vec::new();
    for (message, flags) in messages {
        let mut message = NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(message));
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let start = request.len();
        request.resize(start + message.buffer_len().next_multiple_of(4), 0);
        message.serialize(&mut request[start..]);
    }
    if request.len() > SMALL_REQUEST {
        net::sockopt::set_socket_send_buffer_size_force(socket, request.len())?;
    }
    net::send(socket, &request, SendFlags::empty())?;

    let mut datagram = vec![0; LARGEST_REPLY];
    let mut replies = Vec::new();
    let mut first_error = None;
    loop {
        let length = match net::recv(socket, &mut datagram[..], RecvFlags::empty()) {
            Ok((length, _)) => length,
            Err(Errno::AGAIN) => return first_error.map_or(Ok(replies), Err),
            // More errors than the socket holds. Those that it has kept follow.
            Err(Errno::NOBUFS) => continue,
            Err(error) => return Err(error.into()),
        };
        for bytes in split(&datagram[..length]) {
            match NetlinkMessage::<M>::deserialize(bytes).map(|message| message.payload) {
                Ok(NetlinkPayload::InnerMessage(reply)) => replies.push(reply),
                Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                    first_error.get_or_insert(error.to_io());
                }
                Ok(NetlinkPayload::Done(done)) if done.code < 0 => {
                    first_error.get_or_insert(io::Error::from_raw_os_error(-done.code));
                }
                Ok(_) => {}
                // Someone else's exotic device or route must not stop the work on ours.
                Err(error) => debug!(%error, "skipped a netlink message that cannot be decoded"),
            }
        }
    }
}

pub fn dump<M: NetlinkSerializable + NetlinkDeserializable>(socket: &OwnedFd, request: M) -> io::Result<Vec<M>> {
    exchange(socket, [(request, NLM_F_DUMP)])
}

/// The messages of a datagram.
fn split(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = NetlinkBuffer::new_checked(rest).ok()?.length() as usize;
        let message = rest.get(..length)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// Takes these errors for success, as when what was to be deleted has gone already.
pub fn allowing<T: Default>(harmless: &[Errno], outcome: io::Result<T>) -> io::Result<T> {
    match outcome {
        Err(error) if Errno::from_io_error(&error).is_some_and(|it| harmless.contains(&it)) => Ok(T::default()),
        outcome => outcome,
    }
}
