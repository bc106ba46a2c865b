# The benchmark's own prompts, by task. No head is trained on them or chosen by them.
chat:
  - My neighbour's dog barks all night. Help me word a friendly note about it.
  - I have one free weekend and a small budget. How should I spend it in a city I have never seen?
question:
  - Why does bread rise, and why does it stop?
  - What did the printing press change in Europe?
code:
  - Write a Python function that merges two sorted lists into one sorted list.
maths:
  - A baker makes 14 trays of 12 rolls and sells all but 23 rolls. How many did she sell? Work it out step by step.
translation:
  - "Put this into English: Der Zug nach Hamburg fährt heute zwanzig Minuten später ab."
summary:
  - >-
    The town council voted on Monday to reopen the old river ferry, which closed in 1987 when the road bridge was
    built. The bridge now needs two years of repairs, and without the ferry drivers would face a detour of forty
    kilometres. A local boatyard has offered to restore the original vessel at cost. Shop owners on the east bank
    welcomed the decision, while some residents fear queues of cars along the narrow harbour street. The council
    expects the first crossing in May and says that pedestrians and cyclists will travel free.

    Sum this up in a few sentences.
