"""The web page in a real browser: Debian's `chromium`, driven by playwright."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

HOST = "halo.test"  # it is loopback, but as on a LAN, the browser calls it no secure context
PHONE = {"viewport": {"width": 375, "height": 740}, "is_mobile": True, "has_touch": True}
DESKTOP = {"viewport": {"width": 1320, "height": 820}}
expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "These tests need a browser: apt-get install chromium"
    names = f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    flags = [names, "--no-proxy-server", "--disable-gpu"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


class Tab:
    """What a user does and sees. Controls are found by role and name, as a screen reader does."""

    def __init__(self, context, url):
        self.page = page = context.new_page()
        self.faults = []  # exceptions, and what the Content-Security-Policy had to refuse
        self.requests = []
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        page.on("console", self._on_console)
        page.on("request", lambda request: self.requests.append(request.url))
        self.url = url.replace("127.0.0.1", HOST)
        self.questions = page.locator(".question")
        self.answers = page.locator(".answer")
        self.status = page.locator("#status")
        self.message = page.get_by_role("textbox", name="Message", exact=True)
        page.goto(self.url)

    def _on_console(self, message):
        if message.type in ("error", "warning") and "Failed to load resource" not in message.text:
            self.faults.append(message.text)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.message.fill(text)
        self.button("Send").click()

    def answered(self, *answers):
        expect(self.answers).to_have_text(list(answers))
        expect(self.button("Retry")).to_be_visible()

    def open_panel(self, name):
        if self.button(name).get_attribute("aria-expanded") == "false":
            self.button(name).click()

    def titles(self):
        self.open_panel("Conversations")
        return self.page.get_by_role("navigation").get_by_role("link")

    def overflows(self):
        """Whether anything makes the page or the conversation scroll sideways."""
        boxes = self.page.locator("html, #scroller")
        return boxes.evaluate_all("all => all.some(box => box.scrollWidth > box.clientWidth)")
