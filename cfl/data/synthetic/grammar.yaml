# The language of the synthetic stream. Raise VERSION in __init__.py after any change.
#
# In a template, (a|b|) is one of the alternatives, possibly none, and {name} is a phrase from `words`,
# `seasons` or `trends`. Earlier templates and alternatives are commoner. Every request is wrapped in
# {opener} and {closer}. A request's intent is its domain and its template's name, such as music_play_song.
# All titles, bands, teams and places are random combinations of ordinary words.

domains:
  music:
    weight: 16
    say:
      play_song: (play|put on|start|queue up|i want to hear|let me hear) {song}
      play_in_room: (play|put on|stream) {song} (in|on) the {room} speaker
      add_to_playlist: add {song} to my {mood} playlist
      play_genre: (play|shuffle|find) (some|my|more) {mood} {genre}
      play_seasonal: (play|put on|shuffle) (some|) {occasion} (music|songs|hits)
      song_action: (repeat|skip|like|download|show the lyrics to) {song}
      set_volume: (turn|set) the volume (to|up to|down to) {digit}
  video:
    weight: 9
    say:
      watch_show: (watch|play|resume|put on|find|record) {show}
      trailer: (show|play|find) the trailer for {film}
      showtimes: (when|where|what time) is {film} (showing|playing) {day}
      watch_episode: (play|watch) episode {digit} of {show}
      get_film: (rent|buy|stream|book tickets for) {film}
      film_facts: (how long is|who directed|who is in|how good is|tell me about) {film}
      new_episode: is there a new (episode|season) of {show} {day}
  news:
    weight: 8
    say:
      latest: (what is|give me|tell me|read me) the latest on {story}
      updates: (any|is there any|play the) (news|updates|reports) (about|on) {story}
      explain: (what happened with|tell me about|explain|what caused) {story}
      headlines: (read|play|give me) (the|my) {subject} (headlines|news|briefing)
  weather:
    weight: 6
    say:
      chance: (will there be|is there any|should i expect|any chance of) {weather} {day}
      forecast: (what is|how is|tell me) the (weather|forecast|temperature) in {place} {day}
      what_to_wear: (do i need|should i take|should i bring) {gear} {day}
      duration: (how long will|when will) the {weather} (last|stop|start) in {place}
  sport:
    weight: 6
    say:
      score: (what is|tell me|give me) the score (in|of) {match}
      schedule: (when|what time|where|what channel) is {match}
      winner: who (won|is winning|scored in|will win) {match}
      results: (show|read|give) me the {sport} (results|table|schedule|highlights)
  shopping:
    weight: 7
    say:
      product: (order|buy|find|how much is|track my order of|show reviews of) {product}
      add_to_list: (add|put) {goods} (to|on) (my|the) shopping list
      add_to_basket: add {digit} (packs|bags|boxes|cans|bottles|jars) of {grocery} to (my|the) (basket|cart|list)
      reorder: (reorder|order more|we are out of|we need) {grocery} and {grocery}
      deals: (are there|find|show me) (deals|offers|discounts) on {goods}
  cooking:
    weight: 6
    say:
      dish: (how do i make|find a recipe for|what goes in|how long do i cook|what goes with) {dish}
      recipe: (give me|find|show me|i need) (a|an easy|a quick|a healthy) recipe for {food}
      convert: how many (grams|cups|spoons|ounces|calories) are in {number} (grams|cups|spoons|ounces) of {grocery}
      ideas: what can i (make|cook|bake) with {grocery} and {grocery}
  listening:
    weight: 5
    say:
      book: (read|resume|continue|open|download) {book}
      podcast: (play|resume|subscribe to|find the latest episode of) {podcast}
      chapter: (go to|read|skip to) chapter {number} of {book}
      radio: (tune to|play|listen to) {place} (radio|fm|talk radio)
  games:
    weight: 4
    say:
      open: (open|launch|start|let us play|resume) {game}
      level: (how do i beat|give me a hint for|load) level {number} (in|of) {game}
      joke: tell me a (joke|story|riddle|fact|poem) about the {noun}
      dice: (roll|throw) {digit} dice
  travel:
    weight: 4
    say:
      route: (how do i get|how far is it|find a flight|book a train|get me a taxi|what is the traffic) to {destination}
      booking: (find|book) a (hotel|room|table|tour|car) (in|near) {destination} for {day}
      timetable: (when is|what time is) the (next|first|last) (bus|train|ferry|tram) from {place} to {place}
      outing: (where can i go|is it a good day for|find a place for) {outing} near {place}
  calendar:
    weight: 5
    say:
      occasion: (how many days until|when is|what day is|what should i plan for) {occasion}
      remind_chore: remind me to {chore} {day}
      meeting: (add|schedule|cancel|move) (the|my) {meeting} with {contact} {day} at {hour}
      remind_errand: remind me to {errand} at {hour} {daypart}
      agenda: what (is on|do i have on|is next on) my (calendar|schedule|agenda) {day}
  home:
    weight: 6
    say:
      appliance: (turn|switch) (on|off) the {room} {appliance}
      climate: (turn|switch) (on|off|up|down) the {climate} in the {room}
      light_colour: (set|make|turn|change) the {room} (lights|lamp) (to|) {colour}
      brightness: (dim|brighten|set) the {room} lights to {number} percent
      door: (lock|unlock|open|close|check) the (front|back|garage|side|garden) (door|gate|window|camera)
  timers:
    weight: 5
    say:
      set_timer: (set|start) a timer for {number} (minutes|seconds|hours)
      set_alarm: (set an alarm for|wake me up at|change my alarm to) {hour} (thirty|fifteen|forty five|) {daypart}
      named_timer: (set|start|cancel|pause|check) (the|my|a) {grocery} timer
      cancel_alarm: (cancel|snooze|stop|delete) (my|the) {hour} o clock alarm
  messages:
    weight: 3
    say:
      call: (call|phone|ring|video call) {contact} (at home|at work|on speaker|)
      send: (tell|text|message|email) {contact} (that|) {message}
      read: (read|play|do i have) (any|my|new) (messages|emails|voicemail) from {contact}
  questions:
    weight: 4
    say:
      craze: (what is|who started|how do i join|why is everyone talking about|show me) {craze}
      translate: (how do you say|translate) {noun} (in|into) {language}
      word: (how do you spell|define|what is the opposite of|what rhymes with) {adjective}
      sum: what is {number} (times|plus|minus|divided by) {number}
      size: (how big|how old|how heavy|how fast|how tall) is (a|the) {noun}
  health:
    weight: 2
    say:
      workout: (start|log|track|plan) a {number} minute {exercise} (workout|session|class)
      ailment: (what helps with|how do i treat|what are the signs of) {ailment}
      activity: how (many steps did i take|long did i sleep|far did i walk) (today|yesterday|last week)

# Each kind invents its fields once for each title; `say` lists the ways of asking for it.
trends:
  song:
    title: ["{adjective} {noun}", "{verb} the {noun}", "{noun} in the {noun}", "{verb} my {adjective} {noun}"]
    band: ["the {adjective} {plural}", "{colour} {noun} {group}", "{noun} and the {plural}"]
    say: ["{title} by {band}", "the song {title}", "the new album by {band}"]
  film:
    title: ["the {adjective} {noun} of {landmark} {landform}", "{adjective} {plural} {digit}", "{plural} of the {adjective} {noun}"]
    say: ["{title}", "the movie {title}"]
  show:
    title: ["{landmark} {landform} {plural}", "the {adjective} {noun} (show|files|diaries|club)", "{adjective} {plural} and {plural}"]
    say: ["{title}", "the series {title}"]
  story:
    what: ["{subject} {incident}", "{noun} {incident}"]
    where: ["{compass} {landmark} {landform}", "{landmark} {landform}"]
    say: ["the {what} in {where}", "the {where} {what}"]
  match:
    home: ["{landmark} {plural}"]
    away: ["{landform} {plural}"]
    say: ["the {home} against the {away}", "the {away} game at the {home}"]
  product:
    brand: ["{colour} {noun}", "{adjective} {noun}"]
    item: ["{gadget} (pro|mini|max|plus|lite|ultra|air)", "(smart|wireless|portable|electric|solar) {gadget}"]
    say: ["the {brand} {item}", "the new {item} from {brand}"]
  dish:
    name: ["{cooked} {grocery} {course} with {grocery}", "{cooked} {grocery} and {grocery} {course}"]
    say: ["{name}"]
  book:
    title: ["the {noun} and the {adjective} {noun}", "a {noun} of {adjective} {plural}", "how to {verb} a {adjective} {noun}"]
    say: ["{title}", "the book {title}"]
  podcast:
    title: ["{adjective} {noun} (talk|hour|stories|weekly)", "{verb} the {adjective} {plural}"]
    say: ["the {title} podcast", "{title}"]
  game:
    title: ["{adjective} {noun} (quest|quiz|legends|arena|escape)", "{plural} versus {adjective} {plural}"]
    say: ["{title}", "the game {title}"]
  destination:
    name: ["{landmark} {landform} {noun} (festival|fair|market|museum|park)", "{compass} {landmark} {landform} (resort|spa|zoo)"]
    say: ["the {name}"]
  craze:
    name: ["{adjective} {noun} (challenge|dance|diet|meme|trend)", "{verb} your {noun} (challenge|movement)"]
    say: ["the {name}"]

# Phrases by the month in which they peak, in the northern hemisphere.
seasons:
  weather:
    1: heavy snow | black ice | freezing fog
    3: strong winds | sleet | late frost
    4: light showers | high pollen
    6: warm sunshine | clear skies
    7: extreme heat | thunder storms | high humidity
    9: morning mist | light drizzle
    10: heavy rain | flooding | gales
    12: snow flurries | hard frost
  gear:
    1: snow boots | a wool hat | a thick scarf
    4: a light jacket | an umbrella
    7: sun cream | a sun hat | sandals
    10: a rain coat | rubber boots
    12: warm gloves | a winter coat
  occasion:
    1: new year | the winter sales
    2: valentines day | lunar new year | carnival
    3: the first day of spring | pancake day
    4: easter sunday | earth day
    5: mothers day | the spring holiday
    6: graduation day | fathers day | midsummer
    7: the summer break | the beach party
    8: the street fair | the meteor shower
    9: back to school | the harvest festival
    10: halloween | the festival of lights
    11: thanksgiving | black friday | bonfire night
    12: christmas eve | the winter solstice | the office party
  sport:
    1: ski jumping | ice hockey
    3: college basketball | rugby
    5: cup final | horse racing
    7: lawn tennis | road cycling | cricket
    8: athletics | sailing
    10: baseball playoff | football league
    12: darts | figure skating
  goods:
    1: a snow shovel | cough drops | a yoga mat
    2: red roses | greeting cards
    4: flower seeds | chocolate eggs | potting soil
    6: charcoal | bug spray | beach towels
    8: school bags | pencils and notebooks
    10: pumpkins | a witch costume | candles
    12: wrapping paper | fairy lights | gift cards
  food:
    1: beef stew | lentil soup | hot porridge
    4: roast lamb | asparagus risotto | rhubarb crumble
    6: strawberry shortcake | grilled corn
    7: iced tea | watermelon salad | peach sorbet
    9: apple pie | plum jam
    11: pumpkin soup | roast turkey | cranberry sauce
    12: ginger cookies | mulled cider
  outing:
    1: skiing | sledding | ice skating
    4: bird watching | a blossom walk
    7: swimming | camping | surfing | a picnic
    10: apple picking | a forest hike
  chore:
    1: salt the driveway | renew the gym pass
    4: file my taxes | plant the tomatoes | clean the windows
    7: water the garden | mow the lawn | pack for the beach
    10: rake the leaves | clear the gutters | book a flu shot
    12: wrap the presents | decorate the tree
  climate:
    1: heating | electric blanket | radiator
    4: air purifier
    7: air conditioning | ceiling fan | cooler
    10: heater | dehumidifier
  ailment:
    1: the flu | a sore throat | dry skin
    4: hay fever | itchy eyes
    7: sunburn | insect bites | heat stroke
    10: a cold | a cough

words:
  opener: "| | | | | | | | hey | please | ok | assistant | hey assistant | um | quick | right"
  closer: "| | | | | | | | please | thanks | now | for me | again | thank you"
  digit: two | three | five | four | six | seven | eight | nine | ten
  hour: seven | six | eight | nine | five | ten | four | three | eleven | two | twelve | one
  number: >-
    ten | five | twenty | fifteen | thirty | two | three | twelve | forty | eight | four | fifty | six |
    twenty five | forty five | seven | sixty | nine | ninety | eleven | eighteen | seventy | eighty | thirteen |
    fourteen | sixteen | thirty five | seventeen | nineteen | seventy five
  day: >-
    today | tomorrow | tonight | this weekend | on friday | on saturday | on monday | on sunday | next week |
    on tuesday | on wednesday | on thursday | this evening | tomorrow morning | this afternoon
  daypart: in the morning | am | pm | tomorrow | in the evening | every weekday | tonight
  room: >-
    kitchen | living room | bedroom | office | bathroom | hallway | dining room | garage | porch | basement |
    nursery | guest room | attic | patio | study
  appliance: lights | lamp | tv | speaker | plug | fan | kettle | radio | vacuum | printer | oven | screen
  contact: >-
    mum | dad | my sister | my brother | grandma | my partner | my boss | the doctor | grandpa | the dentist |
    my son | my daughter | the school | my neighbour | the plumber | my cousin | the vet | my aunt | my uncle |
    the bank | the landlord | my coach
  message: >-
    i am running late | dinner is ready | i am on my way | i will call later | happy birthday | i got home safely |
    the keys are under the mat | we need to talk | the meeting has moved | i miss you | the parcel arrived
  meeting: meeting | appointment | lunch | call | dinner | lesson | interview | visit | review | coffee
  errand: >-
    take my pills | feed the cat | walk the dog | take out the bins | pay the rent | do the laundry |
    pick up the kids | charge my phone | post the letter | return the books | defrost the chicken | buy stamps
  mood: >-
    relaxing | happy | workout | party | sleep | focus | morning | sad | driving | romantic | dinner | upbeat |
    calm | classic | acoustic
  genre: >-
    pop | rock | jazz | country | hip hop | classical music | blues | folk | soul | reggae | techno | metal |
    disco | opera | funk | gospel | punk | salsa
  subject: >-
    election | business | science | health | energy | transport | housing | farming | banking | climate |
    school | space | water | trade | airline | hospital | police | railway
  incident: >-
    strike | scandal | inquiry | vote | protest | shortage | merger | trial | summit | recall | outage |
    rescue | discovery | ban | deal | crisis | leak | reform | auction | dispute
  language: spanish | french | german | italian | japanese | chinese | arabic | hindi | polish | greek | swahili
  exercise: yoga | running | walking | cycling | stretching | rowing | boxing | dance | breathing | strength
  grocery: >-
    milk | eggs | bread | rice | pasta | chicken | cheese | coffee | butter | potato | tomato | onion | banana |
    flour | sugar | beans | garlic | salmon | yogurt | honey | lemon | carrot | spinach | mushroom | bacon | tofu |
    pepper | oats | ginger | coconut | almond | mango | cherry | chilli | basil | mint | olive | tuna | peanut |
    cabbage | cinnamon | vanilla | avocado | sesame | lime | pear | walnut | shrimp
  cooked: baked | crispy | spicy | roasted | creamy | smoked | fried | whipped | pickled | glazed | frozen | stuffed
  course: salad | soup | pie | curry | toast | noodles | cake | tacos | bowl | pancakes | burger | dumplings
  gadget: >-
    headphones | watch | blender | tablet | camera | kettle | toothbrush | speaker | scooter | console | charger |
    keyboard | drone | mattress | backpack | trainers | projector | grill | doorbell | bottle
  colour: >-
    blue | red | white | green | yellow | purple | orange | pink | gold | silver | black | amber | violet |
    crimson | grey | copper | indigo | ivory | scarlet | teal
  place: >-
    town | the city centre | maple bay | north cedar | stone harbour | willow creek | east ridge | pine valley |
    silver lake | old mill town | west meadow | iron bridge | south haven | elm park | fox hollow | cliff point |
    birch falls | amber beach | granite hill | lower marsh
  compass: north | south | east | west | upper | lower | new | old | central | outer
  landmark: >-
    maple | cedar | willow | pine | elm | birch | oak | stone | iron | granite | mill | chapel | castle | market |
    salt | clay | coral | ash | holly | fern | heather | flint | marble | amber | barley | beacon | abbey | slate
  landform: >-
    bay | valley | creek | ridge | harbour | lake | falls | hill | island | beach | canyon | marsh | meadow |
    point | springs | hollow | haven | heights | coast | forest | plains | cove | bridge | cliff
  group: band | club | trio | orchestra | project | choir | collective | quartet | crew | machine
  verb: >-
    chase | hold | follow | break | catch | save | burn | paint | steal | find | leave | shake | carry | wake |
    hide | build | climb | forget | remember | light | cross | keep | drop | tame | race | mend | borrow | bury |
    spin | trust | kiss | fight | haunt | lift | melt | count | free | guard | sink | fold
  adjective: >-
    golden | broken | silent | wild | lonely | electric | hidden | burning | little | midnight | lost | secret |
    frozen | velvet | restless | hollow | bright | bitter | gentle | savage | distant | crooked | endless | lucky |
    paper | neon | ancient | brave | clever | dizzy | empty | fierce | giant | humble | jolly | lazy | magic |
    narrow | perfect | quiet | royal | rusty | sleepy | tiny | wicked | wooden | young | cosmic | dusty | fallen |
    famous | foolish | glass | hungry | invisible | last | loud | nimble | plastic | polite | proud | rapid |
    sacred | shallow | sharp | simple | smooth | sour | strange | sudden | sweet | tender | twisted | urban |
    vivid | wandering | weary | wise | curious | eternal
  noun: >-
    heart | moon | river | shadow | fire | dream | road | star | ocean | garden | mirror | thunder | crown | ghost |
    tiger | window | mountain | letter | engine | feather | lantern | anchor | desert | dragon | echo | falcon |
    harvest | horizon | jungle | kingdom | ladder | machine | needle | orchard | palace | planet | rabbit | rocket |
    saddle | signal | sparrow | storm | temple | tower | tunnel | violin | wagon | whale | whisper | wolf | arrow |
    balloon | basket | bell | blanket | button | candle | canoe | circus | cloud | comet | compass | cottage |
    crystal | diamond | dolphin | drum | eagle | empire | fountain | glacier | hammer | helmet | kite | lion |
    magnet | mask | monkey | mystery | otter | panda | parade | pearl | piano | pillow | pirate | pocket | puzzle |
    rainbow | ribbon | robot | rose | sailor | shield | spider | statue | sunset | sword | ticket | treasure |
    trumpet | turtle | umbrella | village | volcano | wheel | wizard | zebra | badger | cactus
  plural: >-
    foxes | kings | wolves | angels | rebels | giants | ravens | strangers | hearts | tigers | pilots | sisters |
    brothers | ghosts | bears | hawks | sharks | knights | rangers | comets | owls | bandits | dancers | doctors |
    hunters | lions | miners | nomads | outlaws | panthers | poets | queens | riders | sailors | spies | thieves |
    twins | vikings | wizards | bees | crows | dragons | eagles | flames | horses | jets | monks | otters |
    pirates | robins | saints | titans | waves | witches | rockets | bulls
