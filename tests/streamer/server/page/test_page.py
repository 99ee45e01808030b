"""The web page, in a real browser, against the real server."""

import contextlib
import io
import json
import threading

import pytest
import uvicorn
from browsing import DESKTOP, HOST, PHONE, Tab, chromium, expect
from chatting import END, Script, wait_for
from paths import ROOT
from PIL import Image
from serving import serving
from starlette.applications import Starlette
from starlette.routing import Mount

from dsv41_stream import Engine, StreamError
from dsv41_stream.server import ServerConfig, create_app
from dsv41_stream.server.loading import LoadingApp
from dsv41_stream.tools.run.conversation import Conversation
from dsv41_stream.tools.serve.connections import listen, url_of
from dsv41_stream.tools.serve.http_server import HttpServer

pytestmark = pytest.mark.slow
both_widths = pytest.mark.parametrize("device", [PHONE, DESKTOP], ids=["phone", "desktop"])
SAMPLE = json.loads((ROOT / "tests/samples/page-chat-v1.json").read_text())
IN_STORE = """async (records) => {
    const result = (request) => new Promise((done) => (request.onsuccess = () => done(request.result)));
    const database = await result(indexedDB.open("dsv41-stream"));
    const table = database.transaction("conversations", "readwrite").objectStore("conversations");
    for (const record of records) table.put(record);
    return result(table.getAll());
}"""  # noqa: E501


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def engine(small, encoder):
    with Engine.open(small, vision=encoder, context_length=2048, threads=1, draft="off") as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with serving(engine, allowed_hosts=[HOST], think="off") as server:
        yield server


@pytest.fixture
def script(engine, monkeypatch):
    script = Script(engine, monkeypatch)
    yield script
    script.gate.set()


@pytest.fixture
def device():
    return DESKTOP


@pytest.fixture
def open_tab(browser, device, server):
    """Opens tabs of one new browser profile. None may meet a fault, or ask another site."""
    tabs = []
    with browser.new_context(**device) as context:

        def open_tab(url=server.url):
            tabs.append(Tab(context, url))
            return tabs[-1]

        yield open_tab
    for tab in tabs:
        assert tab.faults == []
        assert [url for url in tab.requests if not url.startswith(tab.url.partition("#")[0])] == []


def say(tab, script, question, answer):
    script.text = answer + END
    tab.send(question)
    expect(tab.answers.last).to_have_text(answer)
    expect(tab.button("Retry")).to_be_visible()


def hold_after(script, monkeypatch, count):
    """The next answer stands still after `count` tokens, until the gate is set."""
    force = script._force

    def holding(tokens, error, generated, logits):
        if len(generated) == count:
            monkeypatch.setattr(script, "_force", force)
            script.gate.clear()
        return force(tokens, error, generated, logits)

    monkeypatch.setattr(script, "_force", holding)


@both_widths
def test_a_chat_with_a_stop_a_retry_an_edit_and_a_reload(open_tab, script, engine, monkeypatch):
    tab = open_tab()
    assert not tab.page.evaluate("isSecureContext")
    script.text = "The Moon pulls " + "and pulls " * 100
    hold_after(script, monkeypatch, len(engine.encode("The Moon pulls and pulls")))
    tab.send("Why are there tides?")
    expect(tab.answers).to_contain_text(["The Moon pulls"])
    tab.button("Stop").click()
    expect(tab.page.locator(".ending")).to_have_text("Stopped")
    script.gate.set()
    wait_for(lambda: not any(engine.request_counts()))

    script.text = "The **Moon**." + END
    tab.button("Retry").click()
    tab.answered("The Moon.")
    expect(tab.answers.locator("strong")).to_have_text("Moon")
    assert "pulls" not in script.prompt
    say(tab, script, "And winds?", "The Sun.")
    assert "The **Moon**." in script.prompt

    script.text = "Wind." + END
    tab.button("Edit").first.click()
    tab.page.get_by_role("textbox", name="Edit the message").fill("Why are there waves?")
    tab.button("Ask again").click()
    tab.answered("Wind.")
    assert "waves" in script.prompt and "tides" not in script.prompt
    tab.button("Undo").click()
    tab.answered("The Moon.", "The Sun.")

    tab.message.fill("Half a thought")
    wait_for(lambda: len(tab.page.evaluate(IN_STORE, [])[0]["turns"]) == 2)
    tab.page.reload()
    tab.answered("The Moon.", "The Sun.")
    expect(tab.message).to_have_value("Half a thought")
    assert not tab.overflows()
    expect(tab.titles()).to_have_text(["Why are there tides?"])
    tab.button("Delete “Why are there tides?”").click()
    expect(tab.answers).to_have_count(0)
    wait_for(lambda: tab.page.evaluate(IN_STORE, []) == [])


CODE = f'<script>alert("{"wide " * 30}")</script>'
HOSTILE = f"""<script>document.title = "owned"</script><img src=x onerror=alert(1)>
<style>* {{ display: none }}</style><iframe src="//far.test"></iframe> &lt;b&gt;

[a](javascript:alert(1)) [b](JaVa&#83;cript:alert(1)) [c](data:text/html,x) [d](sleep) [e](//far.test)
![pixel](http://far.test/p.png) [fine](https://far.test/ "x\\" onclick=\\"alert(1)")

| {"w" * 70} | <i>b</i> |
|---|--:|
| 1 | \\(a*b*c <u>\\) |

```"><svg/onload=alert(1)>
{CODE}
```"""  # noqa: E501


@both_widths
def test_html_and_script_stay_text(open_tab, script):
    tab = open_tab()
    script.text = HOSTILE + END
    tab.send("<img src=x onerror=alert(1)> **mine**")
    expect(tab.button("Retry")).to_be_visible()
    expect(tab.questions).to_have_text(["<img src=x onerror=alert(1)> **mine**"])
    expect(tab.answers).to_contain_text(['<script>document.title = "owned"</script><img src=x'])
    tags = tab.answers.locator("*:not(button, button *)").evaluate_all(
        "all => all.map(each => each.localName)"
    )
    assert set(tags) == set("p br a div span pre code table thead tbody tr th td".split())  # noqa: SIM905
    expect(tab.answers.locator("td code")).to_have_text("a*b*c <u>")
    links = tab.answers.locator("a").evaluate_all("all => all.map(link => link.href)")
    assert links == ["http://far.test/p.png", "https://far.test/"]
    assert not tab.overflows()

    tab.button("Copy code").click()
    tab.message.press("Control+V")
    expect(tab.message).to_have_value(CODE)


@both_widths
def test_the_key_is_asked_for_once_under_a_prefix(open_tab, script, engine):
    host = Starlette(routes=[Mount("/my/llm", create_app(engine, api_keys=["right"], think="off"))])
    with hosting(host) as url:
        tab = open_tab(f"{url}/my/llm")
        field = tab.page.get_by_label("API key")
        refusal = tab.page.get_by_text("That key was not accepted.")
        expect(field).to_be_focused()
        expect(refusal).to_be_hidden()
        field.fill("wrong")
        field.press("Enter")
        expect(refusal).to_be_visible()
        tab.button("Not now").click()
        expect(tab.status).to_have_text("Locked")

        script.text = "Yes." + END
        tab.send("May I?")  # this asks again, and the message then goes through
        field.fill(" right ")
        field.press("Enter")
        tab.answered("Yes.")
        tab.page.reload()
        expect(tab.status).to_have_text("Ready")
        say(tab, script, "Again?", "Of course.")
    expect(tab.status).to_have_text("Offline")
    tab.button("Retry").click()
    expect(tab.page.locator(".turn .error").last).to_contain_text("connection")
    tab.button("Undo").click()
    tab.answered("Yes.", "Of course.")


@contextlib.contextmanager
def hosting(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()


@both_widths
def test_a_server_that_loads_and_then_sleeps(open_tab, script, engine):
    options = {"allowed_hosts": [HOST], "think": "off"}
    loading = LoadingApp(ServerConfig(**options), engine.config)
    server = HttpServer(loading, drain=5)
    with listen("127.0.0.1", 0) as listener, server.running([listener]):
        loading.progress_of("weights")(1, 2)
        tab = open_tab(url_of(listener))
        expect(tab.status).to_have_text("Loading")
        expect(tab.page.get_by_label("Loading the model")).to_have_js_property("value", 0.4)
        script.text = "Up." + END
        tab.send("Early?")
        expect(tab.page.get_by_text("Waiting for the model to load")).to_be_visible()
        server.attach(create_app(engine, **options), engine)
        tab.answered("Up.")

        engine.sleep()
        tab.page.reload()
        expect(tab.status).to_have_text("Asleep")
        assert engine.is_sleeping
        say(tab, script, "Awake?", "Now I am.")
        expect(tab.status).to_have_text("Ready")


def test_by_keyboard_with_settings_progress_reasoning_and_an_error(open_tab, script):
    tab = open_tab()
    keys = tab.page.keyboard
    expect(tab.message).to_be_focused()
    tab.button("Settings").press("Enter")
    keys.type("Be brief.")
    tab.page.get_by_label("Reasoning").select_option("High")
    tab.page.get_by_label("Temperature").fill("0.25")
    tab.page.get_by_label("Theme").select_option("Dark")
    keys.press("Escape")
    expect(tab.page.locator("body")).to_have_css("background-color", "rgb(23, 25, 27)")

    script.text = "Let me see.</think>Four." + END
    script.gate.clear()
    tab.message.press_sequentially("Two")
    keys.press("Shift+Enter")
    keys.insert_text("and two? " + "1" * 200)
    keys.press("Enter")
    expect(tab.page.locator(".waiting")).to_contain_text("Reading the prompt: ")
    script.gate.set()
    tab.answered("Four.")
    assert "Be brief." in script.prompt and "Two\nand two?" in script.prompt
    assert script.options[-1]["temperature"] == 0.25
    expect(tab.page.get_by_role("status")).to_have_text("Four.")
    expect(tab.page.get_by_text("Let me see.")).to_be_hidden()
    tab.page.locator("summary").press("Enter")
    expect(tab.page.get_by_text("Let me see.")).to_be_visible()

    script.text, script.error = "Hm.</think>Fi", StreamError("The <b>drive</b> is gone.")
    tab.button("Retry").press("Enter")
    expect(tab.page.locator(".turn .error")).to_contain_text("The <b>drive</b> is gone.")
    expect(tab.message).to_be_focused()


def test_an_image_reaches_the_model(open_tab, script):
    file = io.BytesIO()
    Image.new("RGB", (40, 30), "teal").save(file, "PNG")
    tab = open_tab()
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Add an image").click()
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": file.getvalue()})
    expect(tab.button("Remove a.png")).to_be_visible()
    say(tab, script, "What is it?", "Teal.")
    assert min(script.prompts[-1]) < 0  # an image's positions
    expect(tab.questions.get_by_role("img")).to_have_js_property("naturalWidth", 40)


def test_the_cache_shows_live_but_not_in_a_hidden_tab(open_tab, script, engine):
    tab = open_tab()
    say(tab, script, "Hello", "Hello to you.")
    levels = engine.cache_map()
    panel = tab.page.get_by_role("complementary", name="Expert cache")
    expect(panel).to_contain_text(f"{(levels > 0).sum()} of {levels.size} experts in memory")
    expect(panel).to_contain_text("{} layers across, {} experts down".format(*levels.shape))
    expect(panel.locator("#hits")).to_contain_text("%")
    assert float(panel.locator("#speed dd").first.inner_text().replace(",", "")) > 0

    colours = panel.get_by_role("img").evaluate(
        """canvas => {
            const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            return new Set(new Uint32Array(data.buffer)).size;
        }"""  # noqa: E501
    )
    assert colours > 2  # the gaps, and experts of more than one kind

    def set_hidden(value):  # a headless browser has no hidden tabs
        tab.page.evaluate(
            """value => {
                Object.defineProperty(document, "hidden", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            value,
        )

    set_hidden(True)
    tab.page.wait_for_timeout(300)
    asked = len(tab.requests)
    tab.page.wait_for_timeout(1500)
    assert len(tab.requests) == asked
    with tab.page.expect_request("**/live"):
        set_hidden(False)


def test_the_stored_sample_opens_and_a_later_version_is_left_alone(open_tab, script, tmp_path):
    later = {"id": "later", "version": 2, "shape": "unknown"}
    tab = open_tab()
    expect(tab.status).to_have_text("Ready")
    tab.page.evaluate(IN_STORE, [SAMPLE, later])
    tab.page.reload()
    expect(tab.titles()).to_have_text(["What colour is this?"])
    tab.titles().click()
    tab.answered("It is teal.", "Blue and")
    expect(tab.questions.get_by_role("img")).to_have_js_property("naturalWidth", 2)
    expect(tab.page.locator(".reasoning p").first).to_have_text("One flat colour.")
    expect(tab.page.locator(".ending")).to_have_text(["9 tokens · 14.2 tokens/s", "Stopped"])
    assert later in tab.page.evaluate(IN_STORE, [])

    with tab.page.expect_download() as download:
        tab.button("Download this conversation").click()
    download.value.save_as(tmp_path / "chat.json")
    turns = Conversation.load(str(tmp_path / "chat.json")).turns
    assert [(turn.answer, len(turn.images)) for turn in turns] == [
        ("It is **teal**.", 1),
        ("Blue and", 0),
    ]


def test_two_tabs_follow_each_other_and_a_clash_keeps_both(open_tab, script, monkeypatch):
    first = open_tab()
    say(first, script, "One?", "1")
    second = open_tab(first.page.url)
    say(second, script, "Two?", "2")
    first.answered("1", "2")

    script.text = "3" + END
    script.gate.clear()
    first.send("Three?")
    expect(second.questions).to_have_count(3)
    second.send("Four?")  # while the first tab has yet to save its answer
    expect(second.questions).to_have_count(4)
    script.gate.set()
    first.answered("1", "2", "3")
    second.answered("1", "2", "", "3")
    stored = [
        [turn["answer"] for turn in each["turns"]] for each in first.page.evaluate(IN_STORE, [])
    ]
    assert sorted(stored) == [["1", "2", "", "3"], ["1", "2", "3"]]
    expect(first.titles()).to_have_count(2)


def test_full_storage_is_reported_and_the_chat_goes_on(open_tab, script):
    tab = open_tab()
    tools = tab.page.context.new_cdp_session(tab.page)
    tools.send("Storage.overrideQuotaForOrigin", {"origin": tab.url, "quotaSize": 1})
    warning = tab.page.get_by_role("alert")
    say(tab, script, "One?", "1")
    expect(warning).to_contain_text("did not save")
    tools.send("Storage.overrideQuotaForOrigin", {"origin": tab.url})
    say(tab, script, "Two?", "2")
    expect(warning).to_be_hidden()
    tab.page.reload()
    tab.answered("1", "2")
