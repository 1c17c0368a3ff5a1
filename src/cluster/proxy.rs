//! Which proxy a server is reached through, as the manual promises. kube lets NO_PROXY override `proxy-url`, sends
//! loopback to the proxy, and fails on a stray comma.

use std::net::IpAddr;

use anyhow::{Context, ensure};
use http::Uri;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;

pub fn choose(
    proxy_url: Option<&str>,
    server: &Uri,
    environment: impl Fn(&str) -> Option<String>,
) -> anyhow::Result<Option<Uri>> {
    if let Some(url) = proxy_url {
        return parse(url).context("proxy-url cannot be used").map(Some);
    }
    let variable =
        |name: &str| [name, &name.to_lowercase()].into_iter().filter_map(&environment).find(|it| !it.is_empty());
    let (name, port) = if server.scheme_str() == Some("http") { ("HTTP_PROXY", 80) } else { ("HTTPS_PROXY", 443) };
    let (host, port) =
        (server.host().unwrap_or("").trim_matches(['[', ']']).to_lowercase(), server.port_u16().unwrap_or(port));
    let is_direct = host == "localhost"
        || host.parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback())
        || variable("NO_PROXY").unwrap_or_default().to_lowercase().split(',').any(|it| exempts(it.trim(), &host, port));
    let url = variable(name).filter(|_| !is_direct);
    url.map(|url| parse(&url).with_context(|| format!("{name} cannot be used"))).transpose()
}

fn exempts(entry: &str, host: &str, port: u16) -> bool {
    let (pattern, only_port) = match entry.rsplit_once(':') {
        Some((name, port)) if name.ends_with(']') || !name.contains(':') => (name.trim_matches(['[', ']']), port),
        _ => (entry, ""),
    };
    let is_host = match host.parse::<IpAddr>() {
        Ok(address) => pattern.parse() == Ok(address) || pattern.parse().is_ok_and(|it: IpNet| it.contains(&address)),
        Err(_) => host == pattern || host.ends_with(&format!(".{}", pattern.trim_start_matches(['*', '.']))),
    };
    entry == "*" || !pattern.is_empty() && is_host && (only_port.is_empty() || only_port.parse() == Ok(port))
}

/// No error quotes the URL, which may hold a password.
fn parse(url: &str) -> anyhow::Result<Uri> {
    let url = if url.contains("://") { url.trim().to_owned() } else { format!("http://{}", url.trim()) };
    // kube takes the first @ for the end of the password, and Go the last.
    let url: Uri = url.replacen('@', "%40", url.matches('@').count().saturating_sub(1)).parse()?;
    let (scheme, authority) = url.scheme_str().zip(url.authority()).context("it is no URL")?;
    let scheme = scheme.to_lowercase();
    ensure!(["http", "https", "socks5", "socks5h"].contains(&scheme.as_str()), "use http, https or socks5");
    let port = if scheme.starts_with("socks") && url.port().is_none() { ":1080" } else { "" };
    Ok(format!("{scheme}://{authority}{port}").parse()?)
}

/// The user and password of a SOCKS proxy, which kube does not pass on.
pub fn socks_account(proxy: &Uri) -> Option<[String; 2]> {
    let (account, _) = proxy.authority()?.as_str().split_once('@')?;
    let (user, password) = account.split_once(':').unwrap_or((account, ""));
    let is_socks = proxy.scheme_str()?.starts_with("socks");
    is_socks.then(|| [user, password].map(|text| percent_decode_str(text).decode_utf8_lossy().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy(proxy_url: Option<&str>, server: &str, no_proxy: &str) -> Option<String> {
        let environment = |name: &str| match name {
            "HTTPS_PROXY" => Some(String::new()),
            "https_proxy" => Some("proxy:3128".into()),
            "no_proxy" => Some(no_proxy.into()),
            _ => None,
        };
        choose(proxy_url, &format!("https://{server}").parse().unwrap(), environment).unwrap().map(|it| it.to_string())
    }

    #[test]
    fn no_proxy_is_read_as_people_type_it() {
        for (server, exempt, not_exempt) in [
            ("api.example.com:6443", "a, Example.COM ,", "ample.com,,"),
            ("api.example.com:6443", "*.example.com", ".api.example.com"),
            ("api.example.com:6443", ".example.com:6443", "example.com:443"),
            ("api.example.com", "<local>,api.example.com:443", ","),
            ("10.1.2.3:6443", "10.9.9.9/8", "10.0.0.0/16,10.1.*,10.0.0.0/99"),
            ("10.1.2.3:6443", "10.1.2.3:6443", "2.3"),
            ("10.1.2.3", "a,*", ""),
            ("[fd00::1]:6443", "fd00::/8", "fd00::2"),
            ("[fd00::1]:6443", "[fd00:0::1]:6443", "[fd00::1]:1"),
        ] {
            assert_eq!(proxy(None, server, exempt), None, "{exempt}");
            assert_eq!(proxy(None, server, not_exempt).as_deref(), Some("http://proxy:3128/"), "{not_exempt}");
        }
    }

    #[test]
    fn loopback_takes_no_proxy_from_the_environment_and_proxy_url_always_holds() {
        for server in ["localhost:6443", "127.8.0.1", "[::1]:6443"] {
            assert_eq!(proxy(None, server, ""), None);
            assert_eq!(proxy(Some("socks5://jump"), server, "*").as_deref(), Some("socks5://jump:1080/"));
        }
    }

    #[test]
    fn a_password_is_decoded_and_never_shown() {
        assert_eq!(socks_account(&parse("socks5://me:a@b%3A@jump").unwrap()), Some(["me".into(), "a@b:".into()]));
        assert!(!format!("{:#}", parse("socks4://me:Zq7@jump").unwrap_err()).contains("Zq7"));
    }
}
