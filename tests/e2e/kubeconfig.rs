//! Kubeconfigs as people have them. Each that is taken is tried on the real kubectl too.

mod socks;

use std::{fs, os::unix::fs::PermissionsExt};

use base64::prelude::{BASE64_STANDARD, Engine};
use lab::{Program, Site, cluster::ADMIN_TOKEN, pki::Certificate, tools::tool, until};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::{Value, json};

use self::socks::Socks;
use crate::site;

/// The context `it`, with changes to its cluster, and this user.
fn kubeconfig(site: &Site, changes: Value, user: Value) -> Value {
    let mut cluster = json!({"server": site.url(), "certificate-authority": "ca.crt"});
    json_patch::merge(&mut cluster, &changes);
    json!({
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it", "namespace": ""}}],
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": user}],
    })
}

/// In one step, since the controller may be reading the file, or running it as a plugin.
fn save(site: &Site, name: &str, content: impl ToString) -> String {
    let draft = site.file("draft");
    fs::write(&draft, content.to_string()).unwrap();
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o700)).unwrap();
    fs::rename(draft, site.file(name)).unwrap();
    site.file(name).display().to_string()
}

fn using(site: &Site, kubeconfig: &Value) -> Program {
    site.binary().env("KUBECONFIG", save(site, "tried", kubeconfig))
}

/// `status` connects as the commands for many sites do, and `explain` as `run` does.
#[track_caller]
fn works_as_with_kubectl(site: &Site, variables: &[(&str, &str)]) {
    let with = |program: Program| variables.iter().fold(program, |program, (name, value)| program.env(name, value));
    assert!(with(site.program(tool("kubectl"))).run(&["get", "sdewanapplications"]).succeeds().contains("web"));
    with(site.binary()).run(&["explain", "absent"]).fails_with("there is no pod absent in namespace default");
    assert!(with(site.binary()).run(&["status"]).succeeds().contains("web"));
}

/// Logs each run to `runs`, and prints the file `credential`.
fn plugin(site: &Site, status: Value) -> Value {
    let version = "client.authentication.k8s.io/v1";
    save(site, "credential", json!({"apiVersion": version, "kind": "ExecCredential", "status": status}));
    save(site, "plugin", "#!/bin/sh\necho \"$KUBERNETES_EXEC_INFO\" >>\"$HOME/runs\"\ncat \"$HOME/$REPLY\"");
    let env = [json!({"name": "REPLY", "value": "credential"})];
    json!({"exec": {"apiVersion": version, "command": "./plugin", "env": env, "args": null, "interactiveMode": "IfAvailable"}})
}

#[test]
fn what_kubectl_takes_is_taken() {
    let site = site();
    site.app("web");
    let (token, ca) = (json!({"token": ADMIN_TOKEN}), BASE64_STANDARD.encode(fs::read(site.file("ca.crt")).unwrap()));
    let own = Certificate::issue("me");
    for (name, content) in [("token", &format!("{ADMIN_TOKEN}\r\n")), ("me.crt", &own.leaf), ("me.key", &own.key)] {
        save(&site, name, content);
    }
    for (cluster, user) in [
        (json!({"server": site.url() + "/", "proxy-url": "", "tls-server-name": ""}), token.clone()),
        (
            json!({"certificate-authority-data": ""}),
            json!({"token": ADMIN_TOKEN, "username": "", "client-key": "", "as": ""}),
        ),
        (
            json!({"certificate-authority": "", "certificate-authority-data": format!("{}\n{}\n", &ca[..76], &ca[76..])}),
            token.clone(),
        ),
        (json!({"certificate-authority": null, "insecure-skip-tls-verify": true}), token.clone()),
        (json!({"extensions": [{"name": "empty"}]}), json!({"tokenFile": "token"})),
        (json!({}), json!({"token": "stale", "tokenFile": "token"})),
        (json!({}), json!({"token": ADMIN_TOKEN, "client-certificate": "me.crt", "client-key": "me.key"})),
        (json!({}), json!({"token": ADMIN_TOKEN, "client-key": "me.key"})),
        (json!({}), plugin(&site, token.clone())),
    ] {
        println!("{cluster} {user}");
        works_as_with_kubectl(&site, &[("KUBECONFIG", &save(&site, "tried", kubeconfig(&site, cluster, user)))]);
    }

    let untidy = "current-context: ''\npreferences: {}\npreferences: {}\nusers:\n- name: half\n  user: {auth-provider: \
                  {config: null}}\nclusters: [{name: half}]\ncontexts:\n- {name: half, context: {}}\n- context: {user: half}";
    let (clean, gone) = (save(&site, "clean", kubeconfig(&site, json!({}), token)), site.file("gone"));
    let list =
        [&gone.display().to_string(), "", &save(&site, "empty", ""), &save(&site, "untidy", untidy), &clean].join(":");
    works_as_with_kubectl(&site, &[("KUBECONFIG", &list)]);
    let _cnf = site.cnf("cnf1");
    let _controller = site.controller_as(site.binary().env("KUBECONFIG", list), &[]);
    site.reports("web", "InSync");
}

#[test]
fn proxy_url_always_holds_and_the_environments_is_not_for_loopback() {
    let site = site();
    site.app("web");
    let proxy = Socks::to(site.url().replace("https://", "").parse().unwrap());
    let url = |account: &str| format!("socks5://{account}{}", proxy.address);
    for (proxy_url, no_proxy, account) in
        [(None, " ,a b,", None), (Some(url("")), "*", Some("")), (Some(url("me:p%40ss@")), ",", Some("me:p@ss"))]
    {
        let tried = kubeconfig(&site, json!({"proxy-url": proxy_url}), json!({"token": ADMIN_TOKEN}));
        let (path, other) = (save(&site, "tried", &tried), url("other:other@"));
        works_as_with_kubectl(&site, &[("KUBECONFIG", &path), ("HTTPS_PROXY", &other), ("NO_PROXY", no_proxy)]);
        assert_eq!(proxy.last_account().as_deref(), account);
        using(&site, &tried).env("HTTPS_PROXY", &other).env("NO_PROXY", no_proxy).run(&["status"]).succeeds();
        assert_eq!(proxy.last_account().as_deref(), account);
    }
}

#[test]
fn a_plugin_is_run_once_and_again_when_its_credential_expires_or_is_refused() {
    let site = site();
    let runs = || fs::read_to_string(site.file("runs")).unwrap_or_default().lines().count();
    let lasting = |seconds| {
        let expiry = k8s_openapi::jiff::Timestamp::now() + std::time::Duration::from_secs(seconds);
        kubeconfig(
            &site,
            json!({}),
            plugin(&site, json!({"token": ADMIN_TOKEN, "expirationTimestamp": expiry.to_string()})),
        )
    };
    let mut shared = lasting(50);
    shared["contexts"] =
        json!(["a", "b"].map(|name| json!({"name": name, "context": {"cluster": "it", "user": "it"}})));
    using(&site, &shared).run(&["delete", "--group=none", "--all-contexts"]).succeeds();
    assert_eq!(runs(), 1);
    assert!(fs::read_to_string(site.file("runs")).unwrap().contains(r#""interactive":false"#));

    let _cnf = site.cnf("cnf1");
    let _controller = site.controller_as(using(&site, &lasting(2)), &[]);
    until("the plugin is run", || runs() > 1);
    plugin(&site, json!({"token": "revoked"}));
    let before = runs();
    site.app("web");
    until("it is run after the expiry, and after the refusal", || runs() > before + 1);
    plugin(&site, json!({"token": ADMIN_TOKEN}));
    site.app("later");
    site.reports("later", "InSync");
}

#[test]
fn contexts_that_are_aliases_of_one_share_even_a_plugins_failure() {
    let site = site();
    let exec = json!({"exec": {"command": "sh", "args": ["-c", "echo >>\"$HOME/runs\"; exit 1"]}});
    let Value::Object(mut fields) = kubeconfig(&site, json!({}), exec) else { unreachable!() };
    fields.remove("contexts");
    let first = "contexts:\n- {name: it, context: &base {cluster: it, user: it}}\n".to_owned();
    let contexts = (0..200).map(|n| format!("- {{name: site-{n}, context: {{<<: *base, namespace: n{n}}}}}\n"));
    let text: String =
        [first].into_iter().chain(contexts).chain(fields.iter().map(|(key, it)| format!("{key}: {it}\n"))).collect();
    let ran = site.binary().env("KUBECONFIG", save(&site, "aliases", text)).run(&["status", "--all-contexts"]);
    assert_eq!(ran.stdout.matches("plugin sh failed").count(), 201, "{}", ran.stderr);
    assert!(fs::read_to_string(site.file("runs")).unwrap().lines().count() < 10);
}

#[test]
fn a_token_file_that_is_replaced_is_read_again() {
    let site = site();
    let (_cnf, user) = (site.cnf("cnf1"), json!({"tokenFile": save(&site, "token", "revoked\n")}));
    let controller = site.controller_as(using(&site, &kubeconfig(&site, json!({}), user)), &[]);
    controller.logs("refuses the credentials");
    save(&site, "token", format!("{ADMIN_TOKEN}\n"));
    site.app("web");
    site.reports("web", "InSync");
}

#[test]
fn credentials_that_cannot_be_used_name_the_cause_and_the_fix() {
    let (site, own) = (site(), Certificate::issue("me"));
    let mut old = CertificateDer::from_pem_slice(own.leaf.as_bytes()).unwrap().to_vec();
    let version = old.windows(5).position(|bytes| bytes == [0xa0, 3, 2, 1, 2]).unwrap() + 4;
    old[version] = 0;
    let old = format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(old));
    for (user, words) in [
        (
            json!({"client-certificate": save(&site, "old.crt", old), "client-key": save(&site, "old.key", own.key)}),
            "X.509 v1",
        ),
        (json!({"tokenFile": "gone"}), "cannot read tokenFile"),
        (json!({"exec": {"command": "./gone", "installHint": "Ask for it."}}), "Ask for it."),
        (json!({"exec": {"command": "sh", "args": ["-c", "echo Zq7secret; exit 3"]}}), "plugin sh failed"),
        (json!({"exec": {"command": "echo", "args": ["Zq7secret"]}}), "no ExecCredential"),
    ] {
        let program = using(&site, &kubeconfig(&site, json!({}), user));
        for command in ["run", "status"] {
            assert!(!program.run(&[command]).fails_with(words).contains("Zq7"));
        }
    }
}
