// Where nobody signs in, asks for a name once and keeps it. Each tab has its own, and a new tab starts with the last.

const NAME = "redraft_name";
const nameField = document.querySelector("#who [name=by]");

function keepName() {
  sessionStorage.setItem(NAME, nameField.value);
  document.cookie = `${NAME}=${encodeURIComponent(nameField.value.toWellFormed())}; path=/; max-age=31536000; samesite=strict`;
}

if (nameField) {
  nameField.value = sessionStorage.getItem(NAME) || nameField.value;
  sessionStorage.setItem(NAME, nameField.value);
  nameField.addEventListener("input", keepName);
  document.addEventListener("submit", (event) => {
    if (event.defaultPrevented || event.target.method !== "post") return;
    // Two people with no name would be taken for one, and could undo each other's decisions.
    nameField.value = nameField.value.trim()
      || prompt("Your name, to keep with what you do here:")?.trim()
      || `Guest ${1000 + Math.floor(Math.random() * 9000)}`;
    keepName();
    if (event.target === nameField.form) {
      event.preventDefault();
      nameField.blur();
    }
  });
}
