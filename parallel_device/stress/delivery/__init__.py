"""Runs in which the schedule also decides when messages arrive.

They stand for a network that keeps only each sender's order to one receiver. Arrivals are not
played one by one, since most of their orders make no difference. Instead, each call that could
tell is a question, such as which message a receive takes. An answer is allowed if some order of
arrivals gives both it and all earlier answers.

An answer has a rival if its question could have had another one by waiting, such as a message that
was sent later and did not depend on it. To find those, a strategy has an answer watched: it gets
one bit of an integer, and every event that follows from it carries that bit.
"""
