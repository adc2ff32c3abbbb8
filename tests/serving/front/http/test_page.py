from tests.browser import browser, loaded, text_of
from tests.support import eventually

PROMPT = "<img src=x onerror=alert(1)>"


def test_the_page_streams_a_reply_as_text_and_shows_errors(server, oracle):
    def generate(**fields):
        for name, value in fields.items():
            page.find_element("id", name).clear()
            page.find_element("id", name).send_keys(value)
        page.find_element("id", "send").click()

    wanted = oracle.text(PROMPT, 30)
    with browser() as page:
        page.get(server.url)
        with server.paused() as steps:
            steps.release(12)
            generate(prompt=PROMPT, tokens="30", temperature="0")
            begun = eventually(lambda: text_of(page, "reply"))
            assert wanted.startswith(begun) and begun != wanted
        eventually(lambda: "30 tokens in" in text_of(page, "status"))
        assert (text_of(page, "asked"), text_of(page, "reply")) == (PROMPT, wanted)
        assert not page.find_elements("tag name", "img")
        generate(tokens="5000")
        eventually(lambda: "maximum context length is 128" in text_of(page, "status"))
        assert all(address.startswith(server.url) for address in loaded(page))
