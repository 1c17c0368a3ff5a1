//! An API server that is slow, busy or restored from a backup.

use std::time::Duration;

use lab::{SlowWebhook, app_path, until};

use crate::site;

#[test]
fn the_labs_webhook_holds_only_the_chosen_writes() {
    let site = site();
    ["web", "slow/web"].into_iter().for_each(|name| site.app(name));
    let webhook = site.slow_webhook(&["sdewanapplications"], &["slow"], SlowWebhook::HANG);
    let label = |namespace| site.kubectl(&["label", "-n", namespace, "sdewanapplication/web", "seen=yes"]).succeeds();
    let is_labelled = || site.get(&app_path("slow/web")).unwrap()["metadata"]["labels"]["seen"] == "yes";
    std::thread::scope(|scope| {
        scope.spawn(|| label("slow"));
        until("the write is held", || webhook.delayed() == 1);
        label("default");
        site.app("slow/other");
        assert!(!is_labelled());
        webhook.set_delay(Duration::ZERO);
    });
    assert!(is_labelled() && webhook.delayed() == 1);
}
