# The starts of film reviews, written by a model for this workbook. Each leaves the verdict open.
# `training` and `held_out` share their shapes. No shape under `unlike` is among them.

training:
  a verdict is due:
    - The movie was
    - This film is
    - I thought the movie was
    - The acting was
    - The plot is
    - The ending was
    - The dialogue was
    - The characters are
    - The music in this film is
    - The special effects were
    - The first half of the film is
    - After watching it, I felt
    - When the credits rolled, I was
    - My friends thought the film was
    - Overall, the film is
    - As a thriller, it is
    - Compared to the book, the film is
    - The audience seemed
    - Her performance is
    - Most critics say the film is
  a word or two:
    - This
    - I
    - Well,
    - Honestly,
    - My
    - What a
    - It's
    - There are
    - One of
    - If you
    - So,
    - Having seen
    - A
    - Okay, so
    - Some films
    - In this
    - Every time
    - You will
    - We
    - For me,
  a story:
    - I watched this movie and
    - I saw this film last night and
    - I went to the cinema and
    - Two hours later, I
    - My brother lent me the DVD, so
    - We got to the theater early and
    - I first saw this when I was ten, and
    - Last week a friend took me to
    - It was on television on Sunday, so I
    - I read the novel years ago, and when
    - My wife and I sat down to
    - I came across this one while
    - On a long flight home I decided to
    - Our class was shown this film in
    - I have now seen it twice, and
    - Halfway through the film, my father
    - I bought a ticket because
    - After the screening we
    - My kids asked to see this, and they
    - I knew nothing about this movie before
  about the film:
    - The director has made
    - The story follows a young doctor who
    - Set in Paris in 1920, the film
    - Based on a true story, this movie
    - In the opening scene, two sisters
    - The film was shot in
    - This is the third film in a series that
    - The cast includes
    - Released in 1994, it
    - The plot concerns a farmer and his
    - At just over two hours, the movie
    - The script, adapted from a stage play,
    - This documentary about the ocean
    - The second season picks up where
    - The lead actor plays a teacher whose
    - Much of the action takes place on
    - The studio spent three years on
    - The camera stays close to
    - Like the original, the sequel
    - The show is about
  cut off anywhere:
    - It is the kind of movie that
    - I have to say that this film
    - The thing about this movie is that
    - What struck me most was the
    - Anyone who has seen the
    - If I had to describe it in
    - People who watch a lot of westerns will
    - The reason I am writing this review is
    - There is a moment near the end when
    - As far as science fiction goes, this
    - When it comes to the acting, I
    - You can tell from the first minute that
    - I would say that the
    - Whether or not you know the book, you
    - Looking back on it now, I think
    - Of all the films I saw this year, this one
    - It has been a long time since a movie
    - From the title, you might expect
    - Let me start by saying
    - The more I think about it, the
  a whole sentence:
    - I saw this movie yesterday.
    - This is a film about two brothers.
    - Here is what I thought of it.
    - The movie opened on Friday.
    - I have just finished the last episode.
    - We watched it at home.
    - This is my first review.
    - It runs for ninety minutes.
    - The film is in French, with subtitles.
    - I finally got around to seeing it.
    - Everyone has been talking about this one.
    - The story begins on a train.
    - So that was the sequel!
    - I took my mother to see it.
    - Let's talk about the ending.
    - It was made in 1972.
    - Now for the music.
    - This one is a detective story.
    - I went in with an open mind.
    - I have a few things to say about this film...
  a question:
    - What can I say about this movie?
    - Where do I begin?
    - Have you seen this film yet?
    - So how was it? It
    - Would I watch it again? I
    - What is it about? A
    - How does it compare with the original?
    - And the acting? The
    - Should you see it? If
    - Who is this movie for?
    - What did the audience make of it? They
    - Why did I choose this one? Because
    - Do you remember the first film?
    - Is it like the book? In
    - What happens next? Well,
    - How would I sum it up?
    - What about the script? It's
    - Did it surprise me?
    - What kind of film is this? One that
    - Can a cartoon work for adults? This
  two sentences:
    - I saw it on Saturday. The theater was
    - This is a war film. It tells
    - My sister chose the movie. I
    - The book came out in 1985. The film
    - It starts in a small town. From there, the story
    - I don't often write reviews. But this
    - There are three main characters. Each of them
    - We rented it last night. By the end we
    - The trailer gives little away. What you get is
    - I watch a lot of comedies. This one
    - The film has two parts. In the first,
    - A man returns to his village after twenty years. The rest of the movie
    - It is the director's second film. She
    - I had the afternoon off. So I went to see
    - The series ran for four years. Its last episode
    - This was shown at our local festival. People
    - First, the plot. It
    - I have read the other reviews. In my view,
    - The lights went down. Within minutes,
    - Two strangers meet at an airport. That is the premise, and

held_out:
  a verdict is due:
    - The film was
    - This movie is
    - The soundtrack was
    - Leaving the theater, I felt
  a word or two:
    - Frankly,
    - These
    - After all
    - Most of
  a story:
    - I rented this film and
    - My uncle recorded it for me, so we
    - One rainy evening I sat down with
    - A colleague and I went to see it after
  about the film:
    - The movie centers on a pilot who
    - Filmed in Ireland, this drama
    - The screenplay moves between
    - Made for television in 2003, it
  cut off anywhere:
    - This movie made me feel
    - The first thing you notice is how
    - Viewers who grew up with the comics may
    - All I can tell you is that the
  a whole sentence:
    - I caught the late show on Tuesday.
    - This is a remake of a Danish film.
    - A word about the cast.
    - My family watched it together.
  a question:
    - What did I make of it?
    - And the final scene? It
    - Has anyone else watched this?
    - How is the writing? I
  two sentences:
    - It came out last spring. Since then I
    - The setting is a hotel. The guests
    - My neighbor suggested this film. It turned out to be
    - I know the play well. On screen, the

unlike:
  a form:
    - "Review:"
    - "Genre: drama. Running time: 104 minutes. Verdict:"
    - "Title: The Harbor\nYear: 2011\nComments:"
    - "Subject: last night's movie\n\n"
  an interview:
    - "Q: You saw the premiere. Your thoughts?\nA:"
    - "Host: Tell our listeners about the film.\nGuest: Sure,"
    - "Interviewer: And the new series?\nCritic: I"
    - "Customer: Is this the one with the submarine?\nClerk: Yes, and"
  a letter:
    - "Dear editor,\n\nRegarding the film that you covered last month,"
    - "Hi Mom,\nWe went to the pictures on Friday and"
    - "To the producers of this show:\n"
    - "Dear diary, today's movie"
  quoted speech:
    - 'Asked about the film, one viewer said, "'
    - '"That movie," she told me afterwards, "'
    - 'He switched off the TV and said, "You know,'
    - 'The poster quotes a newspaper: "A'
  a chat message:
    - just got back from the movies lol
    - ok so i watched it and tbh
    - omg u guys that new film
    - "#movienight 2 hrs in and"
  a headline:
    - FILM REVIEW - THE NEW SPACE EPIC
    - "Now Showing | This Week's Big Release"
    - "*** SPOILERS AHEAD ***"
    - LONDON (AP) - The festival's opening film
  a list:
    - "Three things about this movie:\n1."
    - "Notes on the film\n- Acting:"
    - Cast, script, score, editing -
    - "(a) the story, (b) the cast, and (c)"
  a long paragraph:
    - The town where I grew up had one cinema, which changed its program every Thursday. I went back there last month,
      sat in my old seat, and watched this picture, which
    - A retired sailor, his daughter and their lodger share a house by the sea. One winter a letter arrives, and the
      three of them set out for the capital. As a piece of storytelling, all this
    - Our film club meets once a month in the back room of the library. There are twelve of us, and we take turns to
      choose. This time, when the discussion began,
    - Before I get to the movie itself, I should explain that I have read all five books, seen the television version,
      and listened to the radio play. With that in mind,
