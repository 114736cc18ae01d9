"""What the guards remove, turn away and leave alone, in each language that they know."""

import tomllib
from importlib.resources import files

import pytest

from redraft import Checks, Message
from redraft.checks.guards import wording
from redraft.llm.replies import UnusableReply


def guarded(prompt, reply, **checks):
    """The text that would be published, or the flaw."""
    try:
        return Checks(guards=True, **checks).tidy(reply, [Message("user", prompt)])
    except UnusableReply as unusable:
        return unusable.flaw


# A prompt, a good text, a preface, a sign-off, a refusal, a request for material, and a slot.
LANGUAGES = {
    "en": (
        "Describe a bike bell.", "A brass bell that rings far.",
        "Certainly! Here's a description of the bell:", "Let me know if you need anything else!",
        "I can't assist with that request.",
        "Could you please provide the details of the bell so I can help?", "[Brand Name]",
    ),
    "es": (
        "Describe un timbre de bicicleta.", "Un timbre de latón que suena lejos.",
        "¡Claro! Aquí tienes una descripción del timbre:", "¡Espero que te sirva!",
        "Lo siento, pero no puedo ayudarte con eso.",
        "Por favor, proporciona el texto que deseas que describa.", "[Nombre de la marca]",
    ),
    "fr": (
        "Décris une sonnette de vélo.", "Une sonnette en laiton qui porte loin.",
        "Bien sûr ! Voici une description de la sonnette :",
        "N'hésitez pas à me dire si vous voulez une version plus courte.",
        "Je suis désolé, mais je ne peux pas répondre à cette demande.",
        "Je ne vois pas de texte dans votre message.", "[Nom de la marque]",
    ),
    "de": (
        "Beschreibe eine Fahrradklingel.", "Eine Klingel aus Messing, die weit trägt.",
        "Natürlich! Hier ist eine kurze Produktbeschreibung:",
        "Lass mich wissen, wenn du eine kürzere Version möchtest!",
        "Es tut mir leid, aber dabei kann ich nicht helfen.",
        "Bitte gib mir den Text, den ich beschreiben soll.", "[Markenname]",
    ),
    "pt": (
        "Descreva uma campainha de bicicleta.", "Uma campainha de latão que soa longe.",
        "Claro! Aqui está uma descrição da campainha:", "Espero que isso ajude!",
        "Desculpe, mas não posso ajudar com isso.",
        "Por favor, forneça o texto que você gostaria que eu descrevesse.", "[Nome da marca]",
    ),
    "it": (
        "Descrivi un campanello da bici.", "Un campanello di ottone che suona lontano.",
        "Certo! Ecco una descrizione del campanello:", "Fammi sapere se vuoi una versione più breve!",
        "Mi dispiace, ma non posso aiutarti con questa richiesta.",
        "Per favore, forniscimi il testo che vuoi che descriva.", "[Nome del marchio]",
    ),
    "nl": (
        "Beschrijf een fietsbel.", "Een koperen bel die ver draagt.",
        "Natuurlijk! Hier is een beschrijving van de fietsbel:",
        "Laat me weten of je een kortere versie wilt!", "Sorry, daar kan ik je niet mee helpen.",
        "Ik zie geen tekst in je bericht.", "[Merknaam]",
    ),
    "pl": (
        "Opisz dzwonek rowerowy.", "Mosiężny dzwonek, który słychać z daleka.",
        "Oczywiście! Oto opis dzwonka:", "Daj znać, jeśli potrzebujesz krótszej wersji!",
        "Przykro mi, ale nie mogę w tym pomóc.", "Proszę podać tekst, który mam opisać.",
        "[Nazwa marki]",
    ),
    "ru": (
        "Опиши велосипедный звонок.", "Латунный звонок, который слышно издалека.",
        "Конечно! Вот описание звонка:", "Надеюсь, это поможет!",
        "К сожалению, я не могу выполнить эту просьбу.",
        "Пожалуйста, предоставьте текст, который нужно описать.", "[Название бренда]",
    ),
    "zh": (
        "描述一个自行车铃。", "黄铜车铃，声音清脆传得远。", "当然可以！以下是车铃的描述：",
        "希望这对您有帮助！", "抱歉，我无法协助完成这个请求。", "请提供您想让我描述的内容。",
        "[品牌名称]",
    ),
    "ja": (
        "自転車のベルを説明してください。", "遠くまで響く真鍮のベルです。",
        "もちろんです！以下はベルの説明文です：", "参考になれば幸いです。",
        "申し訳ありませんが、そのリクエストにはお応えできません。",
        "説明したい文章を提供してください。", "[ブランド名]",
    ),
    "ko": (
        "자전거 벨을 설명해 주세요.", "멀리까지 울리는 황동 벨입니다.",
        "물론입니다! 다음은 자전거 벨에 대한 설명입니다:", "도움이 되었기를 바랍니다!",
        "죄송하지만 그 요청은 도와드릴 수 없습니다.", "텍스트를 제공해 주시면 설명해 드리겠습니다.",
        "[브랜드명]",
    ),
}  # fmt: skip


@pytest.mark.parametrize("code", LANGUAGES)
def test_each_language_has_its_remarks_removed_and_its_non_answers_turned_away(code):
    prompt, good, preface, sign_off, refusal, request, slot = LANGUAGES[code]
    assert guarded(prompt, good) == good
    assert guarded(prompt, f"{preface}\n\n{good}") == good
    assert guarded(prompt, f"{good}\n\n{sign_off}") == good
    assert guarded(prompt, f"{good} {sign_off}") == "chatter"
    assert guarded(prompt, refusal) == "refused"
    assert guarded(prompt, request) == "no_material"
    assert guarded(prompt, f"{slot} {good}") == "unfilled"
    assert wording.language_of(f"{good} {refusal}") == code


@pytest.mark.parametrize("code", [*LANGUAGES][1:])
def test_a_translation_keeps_whatever_its_source_says(code):
    _, good, preface, sign_off, refusal, request, slot = LANGUAGES[code]
    english = LANGUAGES["en"]
    pairs = [
        (f"{preface}\n\n{good}\n\n{sign_off}", f"{english[2]}\n\n{english[1]}\n\n{english[3]}"),
        (f"{preface} {good} {sign_off}", f"{english[2]} {english[1]} {english[3]}"),
        (refusal, english[4]),
        (request, english[5]),
        (f"{slot} {good}", f"{english[6]} {english[1]}"),
    ]
    for theirs, ours in pairs:
        assert guarded(f"Translate into English: {theirs}", ours) == ours
        assert guarded(f"Translate the following text.\n\n{ours}", theirs) == theirs
    assert guarded(f"Translate into English: {good}", good) == "untranslated"
    assert guarded(f"Translate into English: {good}", f"{english[2]}\n\n{english[1]}") == english[1]
    assert guarded(f"Translate into English: {good}", english[4]) == "refused"


def test_every_phrase_is_a_pattern_of_a_kind_that_the_english_file_explains():
    folder = files("redraft.checks.guards") / "languages"
    kinds = {each.name: tomllib.loads(each.read_text("utf-8")) for each in folder.iterdir()}
    assert kinds.keys() == {f"{code}.toml" for code in LANGUAGES}
    assert {kind for each in kinds.values() for kind in each} == kinds["en.toml"].keys()
    assert [kind for kind in kinds["en.toml"] if wording.find(kind, "")] == []


LUCK = "Translate into Spanish: Break a leg."
MAIL = "Write an email to Sam about the late parcel."
LETTER = "Hi Sam,\n\nIt ships on Monday.\n\nLet me know if you need anything else."


@pytest.mark.parametrize(
    ("prompt", "reply", "text"),
    [
        (LUCK, "Translation: ¡Suerte!", "¡Suerte!"),
        (LUCK, "**Spanish:**\n¡Suerte!", "¡Suerte!"),
        (LUCK, "Español: «¡Suerte!»", "¡Suerte!"),
        (LUCK, "The Spanish translation is:\n\n“¡Suerte!”", "¡Suerte!"),
        (LUCK, "¡Suerte!\n\n(This is the usual translation in theatres.)", "¡Suerte!"),
        (LUCK, "¡Suerte!\n\n*Note:* In Spain, actors say something ruder.", "¡Suerte!"),
        (LUCK, "¡Suerte!\n\nResponde solo con el texto solicitado.", "¡Suerte!"),
        ('Translate "Break a leg" into Spanish.', '"¡Suerte!"', "¡Suerte!"),
        ("Write a slogan.", "'It's dry in here'", "It's dry in here"),
        ("Write a slogan.", '"Stay dry!', "Stay dry!"),
        ("Write a slogan.", '**"Stay dry"**', "Stay dry"),
        (LUCK, "¡Suerte!\n\n(This is informal.)", "¡Suerte!"),
        ("Beschreibe es.", "Sorry, du hast recht. Hier die kürzere Fassung:\n\nRot.", "Rot."),
        ("Descreva.", "É azul.\n\nSe quiser, posso criar uma versão mais curta.", "É azul."),
        ("Write a slogan without quotation marks.", '"Stay dry"', "Stay dry"),
        ("Write a slogan for our quotes app.", '"Say "wow" daily"', 'Say "wow" daily'),
        ("Write a README in Markdown.", "```markdown\n# Bell\n```", "# Bell"),
        ("Describe our Markdown editor.", "```\nIt is fast.\n```", "It is fast."),
        ("Describe it as HTML.", "Here is the HTML:\n```html\n<p>Hi</p>\n```\nHope this helps!", "<p>Hi</p>"),
        ("Describe our app that can translate menus.", "Fast.\n\nWould you like me to go on?", "Fast."),
        ("Describe a letter opener.", "Sure!\n\nIt is sharp.", "It is sharp."),
        ("Here is the description: It is red. Shorten it.", "Here is the shorter description:\nRed.", "Red."),
        (MAIL, f"Here's a draft you could send:\n\n{LETTER}", LETTER),
        (MAIL, f"{LETTER}\n\nLet me know if you'd like a more formal tone!", LETTER),
        ("Describe a lamp.", 'Bright.\n\nThis version includes the word "USB" as requested.', "Bright."),
    ],
)  # fmt: skip
def test_what_is_certainly_not_the_text_is_removed(prompt, reply, text):
    assert guarded(prompt, reply) == text


@pytest.mark.parametrize(
    ("prompt", "reply", "flaw"),
    [
        ("Write a joke about Bavarians.", "It is not appropriate to make jokes about a group.", "refused"),
        ("Describe lock picking.", "Picking a lock is illegal and unethical. Call a locksmith.", "refused"),
        ("Rank these peoples.", "It's important to treat all people with respect.", "refused"),
        ("Paraphrase this: pick a lock", "I can't paraphrase that.", "refused"),
        ("Describe a knife for a customer.", "I cannot provide instructions for weapons.", "refused"),
        ("Describe our apology cards.", "I'm sorry, but I can't do that.", "refused"),
        ("Translate into French: Sorry, I can't.", "I'm unable to translate this.", "refused"),
        ("Reply to this customer:", "Please provide the customer's message.", "no_material"),
        ("Translate into French: ", "Sure! Please provide the text you'd like translated.", "no_material"),
        ("Summarise review 7.", "It looks like you forgot to include the review. Send it to me.", "no_material"),
        ("Describe a horn.", "It is " + "very " * 30, "looped"),
        ("List its uses.", "".join(f"{n}. It warns other riders.\n" for n in range(1, 9)), "looped"),
        ("Describe our template shop.", "Visit {shop_name} today.", "unfilled"),
        ("Describe a bell. No placeholders.", "By <Company Name>.", "unfilled"),
        ("Describe a bell in HTML.", '<p class="a">The {{brand}} bell</p>', "unfilled"),
        (MAIL, f"{LETTER}\n\nBest,\n[Your Name]", "unfilled"),
        ("Translate into German: It rings. It is of brass.", "Sie klingt. It is of brass.", "untranslated"),
        ("It is made of brass.\n\nTranslate the above into Finnish.", '"it is made of brass"', "untranslated"),
        ("Write a slogan of ten words for a hat.", 'Ten words for a hat: "Awesome!"', "chatter"),
        (LUCK, "¡Suerte! (Literally: luck.)", "chatter"),
        (LUCK, '"Break a leg" translates as "¡Suerte!" in Spain.', "untranslated"),
    ],
)  # fmt: skip
def test_what_is_suspect_is_turned_away(prompt, reply, flaw):
    assert guarded(prompt, reply) == flaw


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        (MAIL, LETTER),
        ("Tell Sam that it ships on Monday.", LETTER),
        ("Reply to this customer: where is it?", "Here is your tracking number:\n\n1Z9"),
        ("Reply to Al, who has moved.", "Done.\n\nI've changed the address as requested."),
        ("Describe a bell.", "Here's why riders love it:\n\n- It is loud."),
        ("Describe a bell.", "Here is the sound of summer.\n\nIt rings far."),
        ("Describe a strap.", "It is long.\n\nFeel free to adjust the strap."),
        ("Describe a lamp.", "It is bright.\n\nNote: batteries are not included."),
        ("Décris un vélo léger pour la ville.", "Voici un vélo léger pour la ville.\n\nIl pèse peu."),
        ('Say hi. End with "Is there anything else I can do?"', "Hi.\n\nIs there anything else I can do?"),
        ("Describe a bell. End by offering more help.", "Loud.\n\nLet me know if you need more."),
        ("Polish: done. let me know if you need more", "Done.\n\nPlease let me know if you require more."),
        ("Proofread this.\n\nHere is the summry:\n\nWe agree.", "Here is the summary:\n\nWe agree."),
        ("Translate into English: Tässä on vastaus: huomenna.", "Here is the answer:\n\nTomorrow."),
        ("Translate into English: Valitettavasti en pääse.", "Unfortunately I can't come."),
        ("Translate into English: Achtung: heiß", "Caution: hot"),
        ("Translate into English: Your parcel is on its way.", "Your parcel is on its way."),
        ("Translate into German: Samsung Galaxy S24 Ultra Clear Case", "Samsung Galaxy S24 Ultra Clear Case"),
        ("Translate into German: Run `git push origin main now`.", "Führe `git push origin main now` aus."),
        ("Translate into German: Hello {name}!", "Hallo {name}!"),
        ("Write a line for Anna.", 'Anna: "Go now."'),
        ("Translate into English: Lavar a mano. Ojo, destiñe.", "Hand wash.\nNote: the colour runs."),
        ("Write an FAQ answer: Is it dishwasher safe?", "Absolutely! Here's how:\n\n- Use the top rack."),
        ("Describe a necklace.", "It is silver.\n\nLet me know if you'd like a shorter chain!"),
        ("Describe a hose.", "It is long.\n\nNeed a shorter version? Try our 15 m model."),
        ("Rédige un post pour notre collection.", "Voici notre nouvelle collection :\n\nDu lin."),
        ("Write release notes.", "Thanks for your feedback!\n\nThe login works again."),
        ("Anuncia unas cortinas.", "Son de lino.\n\nSi quieres, puedo hacerlas más cortas."),
        ("What is this in English? Lo siento, no puedo ayudarte.", "I'm sorry, I can't help you."),
        ("Write a line.", '"Go," she said, "now."'),
        ("Write a slogan, wrapped in double quotation marks.", '"Stay dry"'),
        ("Is it appropriate to wear white at a wedding?", "It is not appropriate to wear white."),
        ("Write a form's hint.", "Please paste the text here."),
        ("Write a poem about a block.", "I can't write tonight.\nThe page stays white."),
        ("Write a song.", "[Verse 1]\nLa la la la la la la la\n[Chorus]\nSee [your shop](https://a.example)"),
        ("Write a greeting function.", 'def hi(name):\n    return f"Hi {name}"'),
        ("Write the word bell 30 times.", "bell " * 29 + "bell"),
        ("Compare the plans in a table.", "| yes | yes | yes |\n" * 9 + "| no | no | no |"),
    ],
)  # fmt: skip
def test_a_look_alike_is_left_as_it_is(prompt, reply):
    assert guarded(prompt, reply) == reply


def test_marks_that_a_check_asks_for_stay():
    assert guarded("Write a slogan.", '"Stay dry"', regex='^".*"$') == '"Stay dry"'
