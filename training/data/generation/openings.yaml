# Seeds for the prompts that a target writes for itself. {slots} are filled from `words`; {n} is a number.

# Tasks by weight. For the first four, the target completes an opening in the user's turn.
weights: {chat: 24, question: 17, code: 7, maths: 16, translation: 12, summary: 12, reading: 12}

chat:
  - Write a short story about {topic} in which
  - Write a blog post about {topic} that
  - Write an email to my {person} about
  - Write a poem about
  - Draft a polite message to a {person} who
  - Compose a
  - Create a plan for
  - Describe a
  - Describe how {topic}
  - Explain {topic} to a {person}
  - Explain the difference between
  - Explain why
  - Give me {small} tips for
  - List {small} ways that {topic}
  - Suggest some
  - Imagine you are a {person}.
  - Pretend to be a {person} and
  - You are an expert on {topic}.
  - I am a {person} and I
  - I'm trying to understand {topic}.
  - I need advice. My {person}
  - Can you help me with {topic}?
  - Could you
  - Compare {topic} and
  - Discuss the role of {topic} in
  - "Rewrite this more formally:"
  - "Fix the grammar in this text:"
  - What are the pros and cons of
  - How can I
  - "Here is a puzzle:"
  - "Classify each of these reviews as positive or negative:"
  - Make a table of
question:
  - Who
  - Who was the first
  - Who wrote
  - Who won the
  - Who sang
  - who is the
  - When did
  - When was the
  - when does the
  - Where is
  - Where did the
  - where was
  - What is the name of the
  - What is {topic}
  - What does
  - what is the
  - What year did {place}
  - What happened in {place}
  - What caused
  - Which
  - Which film
  - Why do
  - Why is {topic}
  - How many
  - How does {topic}
  - In {place}, what
  - In the TV series
code:
  - Write a {language} function that
  - Write a Python function to
  - Write a {language} program that
  - Implement a
  - How do I use {language} to
  - "Find the bug in this code:\n\n```python\ndef"
  - Create a Python class for
  - Write an SQL query that
maths:
  - "{name} has {n} {things} and"
  - "{name} buys {small} {things} for ${n} each."
  - "{name} earns ${n} an hour and"
  - "{name} is {n} years old."
  - "{name} and {name} share {n} {things}."
  - "{name} spends {n} minutes a day"
  - "{name} has twice as many {things} as {name}."
  - "{name} sold {n} {things} on Monday,"
  - "{name} wants to buy"
  - A shop sells {things} at ${n}
  - A {person} needs {n} {things}
  - There are {n} {things} in
  - A class has {n} students. {n}% of
  - A car travels {n} miles
  - If {n} {things}
  - "Solve for x: {small}x"
  - What is the probability that
  - Find the area of

# The target continues `foreign` and `passage` as plain text, and the result goes into the {text} of a frame.
# A foreign opening is a whole clause, since after a word or two a small model slips back into English.
foreign:
  - [German, "{wer} {sagte}, dass"]
  - [German, "{wer} {plant}, weil"]
  - [German, "{wann} hat sich in {stadt} {was} verändert, und"]
  - [German, "{wer} {plant}, um die"]
  - [German, "{wann} wurde {was} in {stadt} von"]
  - [German, "Es ist noch nicht klar, ob {was} auch"]
  - [French, "{qui} {dit} que"]
  - [Spanish, "{quien} {dijo} que"]
translation:
  - "Translate from {tongue} into English: {text}"
  - "Translate this {tongue} sentence to English: {text}"
  - "{tongue} to English: {text}"
  - "What does this mean in English? {text}"
  - "{text}\n\nTranslate the text above."
passage:
  - "{place} (Reuters) -"
  - Police in {place} said on {day} that
  - A {n}-year-old {person} from {place} has
  - The government of {place} announced on {day}
  - "{name} {surname}, the former"
  - "{name} {surname} scored twice as"
  - The manager said after {day}'s match that
  - The actress, {n}, told
  - A court heard on {day} how {name} {surname}
  - Researchers studying {topic} have found
  - Shares in the company
  - "{name} {surname} (born"
  - "{name} {surname} was an American"
  - The history of {topic} began
  - The city of {place} is
  - The Battle of
  - The film was released in
  - The song was written by
  - The series premiered on
  - The {year} season was
  - In {year},
  - In the study of {topic},
summary:
  - "Summarize the following article.\n\n{text}"
  - "Summarize this: {text}"
  - "Give a short summary: {text}"
  - "{text}\n\nWhat are the main points?"
  - "{text}\n\nWrite a summary of the text above."
  - "Extract the key facts from this text:\n{text}"
# {phrase} is a few words out of the passage, and {question} one of the target's own.
reading:
  - "{text}\n\nWhat does the passage say about {phrase}?"
  - "{text}\nwho or what is {phrase}"
  - "{text}\nWhen was {phrase}?"
  - "{text}\n{question}"
  - "Use the text to answer.\n\n{text}\n\nQuestion: why {phrase}?"

words:
  small: [two, three, four, five, "2", "3", "4", "5", "6", "8"]
  day: [Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday]
  language: [Python, Python, JavaScript, C++, Java, Rust, Bash, Go]
  name: [Anna, Ben, Carla, David, Elena, Frank, Grace, Hassan, Ivy, James, Kim, Luis, Mary, Noah, Olivia, Peter, Rosa,
         Sam, Tina, Victor, Wendy, John, Sarah, Mark, Lisa, Tom, Emma, Michael, Priya, Paul]
  surname: [Smith, Garcia, Chen, Miller, Khan, Brown, Rossi, Walker, Novak, Taylor, Murphy, Wilson, Okafor, Davis]
  things: [apples, books, cookies, marbles, tickets, pencils, eggs, shirts, boxes, chairs, stickers, bottles, flowers,
           coins, pizzas, toys, cards, oranges, cakes, fish, pages, bags]
  person: [teacher, doctor, child, friend, manager, student, farmer, chef, customer, engineer, landlord, nurse, writer,
           detective, colleague, mother, scientist, coach, lawyer, musician, pilot, tourist]
  place: [London, New York, Germany, France, China, India, Texas, California, Australia, Canada, Japan, Brazil, Egypt,
          Russia, Scotland, Mexico, Rome, Chicago, Kenya, Spain, Washington, Manchester, Ireland, Florida]
  topic: [climate change, machine learning, photosynthesis, inflation, the Roman Empire, jazz, football, gardening,
          nutrition, sleep, quantum physics, democracy, volcanoes, the internet, marketing, chess, vaccines, evolution,
          space travel, cooking, architecture, the oceans, electricity, investing, friendship, painting, cinema, law,
          renewable energy, philosophy, genetics, farming, the Cold War, education, social media, statistics, religion,
          trade, poetry, exercise, mental health, birds, databases, chemistry, mythology, elections, railways, fashion,
          video games, remote work, the human heart, taxes, ethics, baseball, languages, weather, privacy, medicine]
  wer: [Die Regierung, Der Bürgermeister, Das Unternehmen, Die Polizei, Ein Sprecher der Bank, Meine Schwester,
        Der Trainer, Die Gemeinde, Eine junge Ärztin, Der Verein, Das Gericht, Der Minister, Die Schule, Ein Nachbar]
  sagte: [teilte am Freitag mit, hat gestern erklärt, ist fest davon überzeugt, wusste lange nicht, hofft noch immer,
          schrieb in einem Brief, sagte nach dem Treffen, hat schon oft davor gewarnt]
  plant: [will im nächsten Jahr mehr Geld ausgeben, muss eine neue Lösung finden, sucht seit Wochen nach Zeugen,
          hat den Vertrag nicht unterschrieben, möchte ein Haus bauen, konnte leider nicht kommen,
          lädt alle Bürger zu einem Fest ein, arbeitet mit anderen Ländern zusammen]
  wann: [Am Wochenende, Vor zwei Jahren, In den letzten Monaten, Nach der Wahl, Im Sommer, Während des Krieges]
  was: [der Verkehr, die Wirtschaft, das Wetter, der Preis für Strom, die Zahl der Besucher, das Leben der Familien,
        die alte Kirche, der Plan, die Arbeit]
  stadt: [Berlin, München, Wien, Köln, der Schweiz, unserem Dorf, Europa, der Innenstadt]
  qui: [Le gouvernement, Ma mère, La police, Le directeur de l'école, Un ami, L'entreprise]
  dit: [a annoncé hier, pense toujours, ne savait pas, a expliqué aux enfants, espère vraiment]
  quien: [El gobierno, Mi hermano, La profesora, El alcalde de la ciudad, La empresa, Un vecino]
  dijo: [dijo ayer por la tarde, cree todavía, no sabía, explicó a los niños, anunció el lunes]
